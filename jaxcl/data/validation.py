"""The data as tuning sees it."""

from dataclasses import replace

from jaxcl.data.dataset import Column, Dataset
from jaxcl.data.rows import stratified_share


def for_validation(dataset: Dataset, share: float) -> Dataset:
    """The training rows alone, with a share of each class held out in the place of the test set."""
    rows = ~dataset.is_test
    domain, task = (
        column and replace(column, codes=column.codes[rows]) for column in (dataset.domain, dataset.task)
    )
    label = dataset.classes and Column(dataset.y[rows], dataset.classes)
    held_out = stratified_share(
        int(rows.sum()), [column for column in (domain, task, label) if column], share
    )
    return replace(
        dataset,
        x=dataset.x[rows],
        y=dataset.y[rows],
        is_test=held_out,
        test_given=False,
        domain=domain,
        task=task,
    )
