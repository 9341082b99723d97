"""Avalanche as its users run it: one run at a time, with its own strategies, policies and formulas."""

import itertools
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.utils import as_taskaware_classification_dataset
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import DER, EWC, Naive, Replay, SynapticIntelligence
from avalanche.training.plugins import EvaluationPlugin
from job import Job, Timing, now, peak_bytes, serve, standardised
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torch_common import random_rotations, rotated
from torch_convolutions import build


def dataset(x: Tensor, y: Tensor) -> TensorDataset:
    """Tensors that are ready, which spares Avalanche the usual transform of each image."""
    made = TensorDataset(x, y)
    made.targets = y.tolist()
    return made


def parts(job: Job) -> list[tuple[Tensor, Tensor]]:
    arrays = np.load(job.arrays)
    if job.scenario["kind"] == "recorded":
        return [
            (torch.from_numpy(standardised(arrays["x_train"])), torch.from_numpy(arrays["y_train"]).long())
        ] * 2
    pairs = [[torch.from_numpy(arrays[f"{each}_{part}"]) for each in "xy"] for part in ("train", "test")]
    is_flat = job.model["kind"] == "mlp"
    return [((x.flatten(1) if is_flat else x.permute(0, 3, 1, 2)) / 255, y.long()) for x, y in pairs]


def benchmark_of(job: Job, data: list[tuple[Tensor, Tensor]]) -> Any:
    kind, tasks = job.scenario["kind"], job.scenario["tasks"]
    if kind == "recorded":
        # nc_benchmark would sort the rows by their class.
        rows = [as_taskaware_classification_dataset(dataset(*data[0]))]
        return benchmark_from_datasets(train=rows, test=rows)
    if kind not in ("permuted", "rotated"):
        experiences = tasks if kind == "class_incremental" else 1
        return nc_benchmark(*(dataset(*part) for part in data), experiences, task_labels=False, shuffle=False)
    pixels = data[0][0].shape[1]
    changes = [
        torch.randperm(pixels) if kind == "permuted" else random_rotations(1, round(pixels**0.5))
        for _ in range(tasks)
    ]
    train, test = (
        [dataset(x[:, each] if kind == "permuted" else rotated(x, each), y) for each in changes]
        for x, y in data
    )
    same_labels = {"one_dataset_per_exp": True, "class_ids_from_zero_in_each_exp": True}
    return nc_benchmark(train, test, tasks, task_labels=False, shuffle=False, **same_labels)


def model_of(job: Job, x: Tensor, classes: int) -> nn.Module:
    if job.model["kind"] != "mlp":
        return nn.Sequential(build(job.model, x.permute(0, 2, 3, 1).shape[1:], classes), nn.Flatten(0, 1))
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([x.shape[1], *job.model["hidden"], classes]):
        layers += [linear := nn.Linear(inputs, outputs), nn.ReLU()]
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(*layers[:-1])


def strategy_of(job: Job, model: nn.Module) -> Any:
    (rate, strength), method = job.settings[len(job.settings) // 2], job.method
    kind, own = {
        "finetune": (Naive, {}),
        "replay": (Replay, {"mem_size": method.get("capacity")}),
        "der_pp": (
            DER,
            {"mem_size": method.get("capacity"), "alpha": method.get("alpha"), "beta": method.get("beta")},
        ),
        "ewc": (EWC, {"ewc_lambda": strength / 2}),
        "si": (SynapticIntelligence, {"si_lambda": 2 * strength, "eps": method.get("damping")}),
    }[method["kind"]]
    optimizer = torch.optim.Adam if job.train.get("optimizer") == "adam" else torch.optim.SGD
    is_online = job.score == "online_accuracy"
    return kind(
        model=model,
        optimizer=optimizer(model.parameters(), rate),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=job.train["batch_size"],
        eval_mb_size=1000,
        evaluator=EvaluationPlugin(accuracy_metrics(epoch=is_online, stream=not is_online), loggers=[]),
        **own,
    )


def measure(job: Job) -> Timing:
    torch.manual_seed(0)
    data, start = parts(job), now()
    (x, y), classes = data[1], int(data[0][1].max()) + 1
    benchmark, model = benchmark_of(job, data), model_of(job, x, classes)
    strategy = strategy_of(job, model)
    for experience in benchmark.train_stream:
        scores = strategy.train(experience, shuffle=job.scenario["kind"] != "recorded")
        if job.score != "online_accuracy":
            scores = strategy.eval(benchmark.test_stream)
    seconds, accuracy = now() - start, next(value for name, value in scores.items() if "Top1_Acc" in name)
    if job.score == "task_il_accuracy":
        size = classes // job.scenario["tasks"]
        logits = model(x).masked_fill(torch.arange(classes) // size != y[:, None] // size, -torch.inf)
        accuracy = (logits.argmax(-1) == y).float().mean().item()
    return Timing(seconds, accuracy, peak_bytes=peak_bytes())


if __name__ == "__main__":
    serve(measure)
