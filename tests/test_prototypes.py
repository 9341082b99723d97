"""Nearest class mean and streaming LDA against scikit-learn."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from support import blobs, config

import jaxcl


def fitted(method, x, y, batch):
    stepper = jaxcl.Stepper(method, x.shape[1:], 4, train=jaxcl.Train(batch_size=batch))
    for first in range(0, len(x), batch):
        for fresh in (True, False)[: 1 + (first == 0)]:
            stepper.step(x[first : first + batch], y[first : first + batch], fresh=fresh)
    return stepper


@pytest.mark.parametrize(("batch", "offset"), [(1, 0), (7, 0), (7, 1000)])
def test_they_equal_their_batch_forms_at_any_batch_and_offset(batch, offset):
    rng, y = np.random.default_rng(0), np.repeat([2, 0, 1], 30)
    x = np.float32((rng.standard_normal((90, 5)) + 0.7 * y[:, None]) @ rng.standard_normal((5, 5)) + offset)
    centred = np.float64(x) - offset
    nearest, lda = (
        fitted(each, x, y, batch) for each in (jaxcl.NearestMean(), jaxcl.StreamingLDA(shrinkage=1e-9))
    )
    assert np.array_equal(nearest.predict(x), NearestCentroid().fit(centred, y).predict(centred))
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(centred, y).predict_log_proba(centred)
    logits = lda.logits(x)
    np.testing.assert_allclose(log_softmax(logits[:, :3], 1), expected, atol=0.02)
    assert (logits[:, 3] < logits[:, :3].min(1)).all(), "a label never seen comes last"


def test_full_shrinkage_is_the_nearest_mean_with_variance_one():
    x, y = np.float32([[0, 0], [2, 0], [5, 3]]), np.array([0, 0, 1])
    logits = fitted(jaxcl.StreamingLDA(shrinkage=1), x, y, 3).logits([[1, 1]])[0]
    assert logits[0] - logits[1] == pytest.approx((20 - 1) / 2)


def test_an_embedding_runs_once_for_all_runs_and_stands_in_for_the_inputs(tmp_path):
    data, rows = blobs(), []
    embed = lambda x: rows.append(len(x)) or np.tanh(x[:, :3])  # noqa: E731
    settings = config(method="nearest_mean", seeds=2)
    cached = jaxcl.run(settings, data={"source": data, "embed": embed}).runs
    assert sum(rows) == len(data["y_train"]) + len(data["y_test"])
    (tmp_path / "e.py").write_text("import numpy\ndef f(x): return numpy.tanh(x[:, :3])")
    assert cached.equals(jaxcl.run(settings, data={"source": data, "embed": f"{tmp_path}/e.py:f"}).runs)
    assert cached.equals(
        jaxcl.run(settings, data=data | {name: embed(data[name]) for name in ("x_train", "x_test")}).runs
    )
