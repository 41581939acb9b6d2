import sys
import threading

from torchlens_nb.cli import progress


def test_a_long_step_shows_a_bar_and_a_short_one_only_its_name(monkeypatch, capsys):
    threads = threading.active_count()
    steps = progress.StepProgress()
    steps.expected = 3
    monkeypatch.setattr(progress, "DELAY_SECONDS", 600)
    steps("Short")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    drawn, write = threading.Event(), sys.stderr.write
    monkeypatch.setattr(
        sys.stderr, "write", lambda text: (write(text), "|" in text and drawn.set())
    )
    steps("Long")
    assert drawn.wait(60)
    steps.close()
    assert capsys.readouterr().err.startswith("Short\nLong\n\rStep 2 of 3 |")
    # tqdm keeps one thread of its own.
    assert threading.active_count() <= threads + 1
