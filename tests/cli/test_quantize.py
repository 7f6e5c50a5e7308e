import prism
from prism.cli.quantize import _TYPES
from prism.quantization.mixes import MIXES


def test_the_command_writes_what_the_function_does(cli, path, tmp_path):
    options = "--type", "q4_0", "--tokens", 64, "--seed", 3, "--no-awq", "--sdclip-k", 2, "-t", 0
    result = cli("quantize", path, tmp_path / "a", *options)
    assert (result.status, result.out) == (0, "")
    assert "Quantising to Q4_0" in result.err and f"Wrote {tmp_path / 'a'}" in result.err
    prism.quantize(path, tmp_path / "b", "Q4_0", tokens=64, seed=3, awq=False, sdclip=2)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_refusals_take_one_line(cli, path, tmp_path):
    assert "part of the input" in cli("quantize", path, path).error
    assert "Cannot write" in cli("quantize", path, tmp_path / "absent" / "a").error
    assert "is a folder" in cli("quantize", path, tmp_path).error


def test_the_help_lists_every_type():
    assert f"{', '.join(MIXES)}." == _TYPES.replace(" or", ",")
