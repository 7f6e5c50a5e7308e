import pytest

from prism.gguf.variants import default_variant, gguf_variants


@pytest.mark.parametrize(
    ("file", "label"),
    {
        "Llama-3.2-1B-Instruct-Q4_K_M.gguf": "Q4_K_M",
        "qwen2.5-0.5b-instruct-fp16.gguf": "FP16",
        "mistral-7b-v0.1.Q4_K.gguf": "Q4_K",
        "Qwen3-4B-UD-IQ2_XXS.gguf": "UD-IQ2_XXS",
        "model_bf16.gguf": "BF16",
        "model-f16-q8_0.gguf": "Q8_0",
        "model-Q4_0_4_8.gguf": "Q4_0_4_8",
        "model-Q5_K_S-imatrix.gguf": "Q5_K_S",
        "gpt-oss-20b-mxfp4.gguf": "MXFP4",
        "TQ1_0/model.gguf": "TQ1_0",
        "stories15M.gguf": "stories15M",
    }.items(),
)
def test_a_file_is_known_by_its_quantisation(file, label):
    assert gguf_variants([file]) == {label: [file]}


def test_files_that_are_not_models_are_left_out():
    assert gguf_variants(["mmproj-F16.gguf", "m.imatrix.gguf", "imatrix.dat", "README.md"]) == {}
    files = ["m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf"]
    assert gguf_variants(files) == {"Q4_K_M": files[:1]}


def test_parts_make_one_model_and_rivals_go_by_name():
    parts = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert gguf_variants([*reversed(parts), "a-Q4_0.gguf", "b-Q4_0.gguf"]) == {
        "Q8_0": parts,
        "a-Q4_0": ["a-Q4_0.gguf"],
        "b-Q4_0": ["b-Q4_0.gguf"],
    }


def test_the_default():
    assert default_variant(["F16", "Q8_0", "Q4_K_M"]) == "Q4_K_M"
    assert default_variant(["F16", "Q8_0", "Q4_0"]) == "Q8_0"
    assert default_variant(["Q1_0"]) == "Q1_0"
    assert default_variant(["F16", "Q4_0"]) is None
