"""DDP and FSDP2 under `torchrun`: every rank stops together, and knows where the fault began."""

import pytest

from tests.questions.watch import two_ranks
from tests.torchrun import outcomes_on_two_ranks
from torchlens_nb.cli.main import main


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, outcomes_on_two_ranks(two_ranks.__file__, folder)


@pytest.mark.parametrize("check", two_ranks.CHECKS)
def test_on_both_ranks(job, check):
    for outcome in job[1]:
        assert outcome[check] == "passed", outcome[check]


def test_the_report_is_of_the_rank_where_it_began(job, capsys):
    report = job[0] / "report.html"
    assert main(["report", str(job[0] / "run-{rank}.tl"), "-o", str(report)]) == 0
    assert capsys.readouterr().out.startswith("Step 2, on rank 1: NaN began at log_1_1")
    assert '<span class="chip">rank 1</span>' in report.read_text(encoding="utf-8")
