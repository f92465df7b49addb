"""`kfac_train.compare`, with the kernels in every run that is there for its score alone.

The timing pass and the end-to-end pair run on torch as it is.
"""

from typing import Any
from unittest import mock

from fast_kernels import installed
from kfac_train import cli
from kfac_train.allocator import keep_freed_memory
from kfac_train.compare import compare
from kfac_train.comparison import ledger, study
from kfac_train.comparison.outcome import Run
from kfac_train.comparison.timing import describe_machine


def _with_kernels(device: Any) -> str:
    return f"{describe_machine(device)}, with fast_kernels"


class FastLedger(ledger.Ledger):
    def run(self, *arguments: Any, **keywords: Any) -> Run:
        if keywords.get("tag", "").startswith("-timed"):
            return super().run(*arguments, **keywords)
        with installed(), mock.patch.object(ledger, "describe_machine", _with_kernels):
            return super().run(*arguments, **keywords)


if __name__ == "__main__":
    keep_freed_memory()
    with mock.patch.object(study, "Ledger", FastLedger):
        cli.run_command(compare)
