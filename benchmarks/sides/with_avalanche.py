"""Avalanche as its users run it: its own replay strategy and policy, one seed after another."""

import itertools

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from job import Job, Timing, now, peak_bytes
from torch import nn
from torch.utils.data import TensorDataset


def dataset(x: np.ndarray, y: np.ndarray) -> TensorDataset:
    """Tensors that are scaled already, which spares Avalanche the usual per-image transform."""
    made = TensorDataset(torch.from_numpy(x).flatten(1) / 255, torch.from_numpy(y).long())
    made.targets = y.tolist()
    return made


def run(job: Job, train: TensorDataset, test: TensorDataset, seed: int) -> float:
    torch.manual_seed(seed)
    benchmark = nc_benchmark(train, test, job.tasks, task_labels=False, shuffle=False)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([train.tensors[0].shape[1], *job.hidden, benchmark.n_classes]):
        layers += [linear := nn.Linear(inputs, outputs), nn.ReLU()]
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
    model = nn.Sequential(*layers[:-1])
    strategy = Replay(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), job.learning_rate),
        criterion=nn.CrossEntropyLoss(),
        mem_size=job.capacity,
        train_mb_size=job.batch,
        eval_mb_size=1000,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
        scores = strategy.eval(benchmark.test_stream)
    return next(value for name, value in scores.items() if "Top1_Acc_Stream" in name)


def main() -> None:
    job = Job.from_arguments()
    arrays = np.load(job.data)
    train, test = (dataset(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))
    start = now()
    accuracies = [run(job, train, test, seed) for seed in range(job.seeds)]
    Timing((now() - start) / job.seeds, 0, now(), peak_bytes(), float(np.mean(accuracies))).report()


if __name__ == "__main__":
    main()
