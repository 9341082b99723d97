"""River's logistic regression behind its running scaler, one row at a time."""

import numpy as np
from job import Job, Timing, now, peak_bytes, serve
from river import linear_model, optim, preprocessing


def measure(job: Job) -> Timing:
    arrays = np.load(job.arrays)
    rows, labels = (
        [dict(enumerate(row)) for row in arrays["x_train"].tolist()],
        (arrays["y_train"] > 0).tolist(),
    )
    # Two softmax outputs move their difference twice as far as one logistic output moves.
    rate, right, start = 2 * job.train["learning_rate"], 0, now()
    scaler, model = (
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(optim.SGD(rate), intercept_lr=rate),
    )
    for row, label in zip(rows, labels, strict=True):
        scaler.learn_one(row)
        row = scaler.transform_one(row)
        right += model.predict_one(row) == label
        model.learn_one(row, label)
    return Timing(now() - start, right / len(rows), peak_bytes=peak_bytes())


if __name__ == "__main__":
    serve(measure)
