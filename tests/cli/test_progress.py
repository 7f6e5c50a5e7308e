import sys

import pytest

from prism.cli import progress


@pytest.fixture
def play(monkeypatch, capsys):
    """Reports (second, stage, done, total) events, and gives what was shown."""

    def play(*events):
        with progress.StageDisplay() as display:
            for second, *event in events:
                monkeypatch.setattr(progress, "monotonic", lambda now=second: now)
                display(*event)
        return capsys.readouterr().err

    return play


def test_plain_lines(play):
    download = [(second, "Downloading", second, 10) for second in range(11)]
    compiling = (10, "Compiling", 0, 0), (20, "Compiling", 7, 0)
    shown = play(*download, *compiling)
    assert shown == "Downloading\n  60%, 0:00:04 left\nCompiling\n  7 done\n"


def test_an_unannounced_stage_is_shown_only_when_slow(play):
    assert play((0, "Loading", 1, 3), (0.5, "Loading", 3, 3)) == ""
    assert play((0, "Loading", 1, 3), (2, "Loading", 2, 3)) == "Loading\n"


def test_on_a_terminal_the_stage_stays_above_the_bar(play, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    stage, bar = play((0, "Converting [/a]", 0, 2), (1, "Converting [/a]", 2, 2)).split("\n", 1)
    assert stage == "Converting [/a]"
    assert "100%" in bar
