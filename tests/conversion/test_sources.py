import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from prism.conversion import cached_models, convert, resolve
from prism.errors import ModelError, RequestError
from prism.gguf import read_gguf
from tests.conversion.checkpoints import write_checkpoint

PARTS = [f"big/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUF_FILES = ["m-Q4_K_M.gguf", "m-q8_0.gguf", "mmproj-F16.gguf", "README.md", *PARTS]


class Reports(list):
    def __call__(self, stage, done, total):
        self.append((stage, done, total))

    def stages(self):
        """Their names, once each is seen to rise from zero and to reach its total exactly once."""
        stages = list(dict.fromkeys(stage for stage, _, _ in self))
        for name in stages:
            done, totals = zip(*(report[1:] for report in self if report[0] == name), strict=True)
            assert list(done) == sorted(done)
            assert (done[0], {done[-1]}, done.count(done[-1])) == (0, set(totals), 1)
        return stages


def embedding_type(path):
    return read_gguf(path).tensors["token_embd.weight"].format.name


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def gguf_repo(hub):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    return hub


def test_a_file_is_itself(tmp_path):
    path = tmp_path / "model.gguf"
    path.touch()
    assert resolve(path) == resolve(str(path)) == path


@pytest.mark.parametrize(
    "name", ["models/foo.gguf", "here/foo", "here/foo:F16", "foo", "./a/b", "a/b/c", "", "x" * 999]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    for model in name, Path("owner/repo"):
        with pytest.raises(ModelError, match="No such file"):
            resolve(model)
    assert hub.requests == []


def test_a_folder_is_converted_once_and_again_when_it_changes(checkpoint):
    first, second = Reports(), Reports()
    path = resolve(checkpoint, first)
    assert embedding_type(path) == "Q8_0"
    (stage,) = first.stages()
    assert "cached Q8_0" in stage and ":F16" in stage
    assert embedding_type(resolve(f"{checkpoint}:f16")) == "F16"
    assert resolve(f"{checkpoint}/../tiny", second) == path
    assert second == []

    write_checkpoint(checkpoint, max_position_embeddings=1024)
    assert read_gguf(resolve(checkpoint)).metadata["llama.context_length"] == 1024
    assert len(cached_models()) == 2


def test_a_folder_that_cannot_be_converted(checkpoint, tmp_path):
    with pytest.raises(ModelError, match="not a checkpoint"):
        resolve(tmp_path)
    with pytest.raises(RequestError, match="F16, BF16, F32, but not to 'Q4_K_M'"):
        resolve(f"{checkpoint}:Q4_K_M")


@pytest.mark.parametrize(
    ("suffix", "files"), [("", ["m-Q4_K_M.gguf"]), (":Q8_0", ["m-q8_0.gguf"]), (":q6_k", PARTS)]
)
def test_only_the_chosen_files_are_downloaded(gguf_repo, capfd, suffix, files):
    reports = Reports()
    path = resolve(f"owner/repo{suffix}", reports)
    assert gguf_repo.downloads == files
    assert path.read_text() == files[0]
    assert path.with_name(Path(files[-1]).name).read_text() == files[-1]
    assert reports.stages() == ["Downloading owner/repo"]
    assert reports[-1][2] == len("".join(files))
    assert capfd.readouterr() == ("", "")


def test_a_cached_model_needs_no_network_and_no_heavy_imports(gguf_repo, checkpoint):
    paths = [resolve("owner/repo:q4_k_m"), resolve(checkpoint)]
    gguf_repo.requests.clear()
    script = (
        "import sys; from prism.conversion import resolve\n"
        "print(*map(resolve, sys.argv[1:]), sep='\\n')\n"
        "assert not {'huggingface_hub', 'gguf', 'filelock', 'safetensors'} & sys.modules.keys()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "Owner/Repo", checkpoint])
    assert output.decode().splitlines() == list(map(str, paths))
    assert gguf_repo.requests == []


def test_another_cached_quantisation_is_not_the_default(gguf_repo):
    resolve("owner/repo:Q8_0")
    assert resolve("owner/repo").name == "m-Q4_K_M.gguf"


def test_a_precise_model_is_the_least_rounded_unless_one_is_named(gguf_repo, checkpoint):
    assert resolve("owner/repo").name == "m-Q4_K_M.gguf"
    assert resolve("owner/repo", precise=True).name == "m-q8_0.gguf"
    gguf_repo.files["m-BF16.gguf"] = b"more"
    assert resolve("owner/repo", precise=True).name == "m-BF16.gguf"
    assert resolve("owner/repo:Q4_K_M", precise=True).name == "m-Q4_K_M.gguf"
    assert embedding_type(resolve(checkpoint, precise=True)) == "F16"


def test_the_choices_are_listed(gguf_repo):
    with pytest.raises(ModelError, match=r"no 'F16' model.* 'Q6_K', 'Q4_K_M', 'Q8_0'\.$"):
        resolve("owner/repo:F16")
    gguf_repo.files = {"m-Q2_K.gguf": b"2", "m-Q3_K.gguf": b"3"}
    with pytest.raises(ModelError, match=r"no default model.* 'Q2_K', 'Q3_K'"):
        resolve("owner/repo")
    gguf_repo.files = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    with pytest.raises(ModelError, match="neither a GGUF model nor a safetensors"):
        resolve("owner/repo")


def test_a_repository_out_of_reach(gguf_repo, monkeypatch):
    with pytest.raises(ModelError, match="neither a local path nor a repository"):
        resolve("owner/absent")
    del gguf_repo.files[PARTS[1]]
    with pytest.raises(ModelError, match=f"lacks the file '{PARTS[1]}'"):
        resolve("owner/repo:Q6_K")
    gguf_repo.is_gated = True
    with pytest.raises(ModelError, match=r"gated.* set HF_TOKEN"):
        resolve("owner/repo")
    gguf_repo.page = b"<html>Sign in to this network</html>"
    with pytest.raises(ModelError, match="does not answer as the Hub does"):
        resolve("owner/repo")
    gguf_repo.shutdown()
    gguf_repo.server_close()
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(ModelError, match="Cannot download owner/repo"):
            resolve("owner/repo")
    assert cached_models() == []


def test_a_failure_of_xet_is_a_refusal(gguf_repo, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("CAS service error")

    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", fail)
    with pytest.raises(ModelError, match="Cannot download owner/repo: CAS"):
        resolve("owner/repo")


@pytest.mark.parametrize("shards", [1, 2])
def test_a_checkpoint_is_fetched_converted_and_not_kept(hub, tmp_path, shards):
    folder = write_checkpoint(tmp_path / "repo", shards=shards)
    needed = files_of(folder)
    hub.files = needed | {"consolidated.safetensors": b"x", "onnx/config.json": b"{}"}
    reports = Reports()
    path = resolve("owner/repo", reports)
    assert sorted(hub.downloads) == sorted(needed)
    assert [stage.split()[0] for stage in reports.stages()] == ["Downloading", "Converting"]
    assert path.read_bytes() == convert(folder, tmp_path / "local.gguf").read_bytes()
    assert cached_models()[0].size < path.stat().st_size + 1000
    assert embedding_type(resolve("owner/repo:bf16")) == "BF16"
    assert embedding_type(convert("owner/repo", tmp_path / "out.gguf", "F32")) == "F32"


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.files = files_of(write_checkpoint(tmp_path / "repo", family="Mamba"))
    with pytest.raises(ModelError, match="Use a GGUF"):
        resolve("owner/repo")
    assert hub.downloads == ["config.json"]
