import asyncio
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from prism.batch import Job, runner
from prism.cli import main
from tests.server.process import started

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 3, "seed": 0}
THREE = [{"prompt": prompt} | SHORT for prompt in "abc"]


def test_every_form_of_line(job, model):
    def request(url, **body):
        return {"custom_id": url, "method": "POST", "url": url, "body": {"model": "any", **body}}

    job.write(
        request("/v1/chat/completions", messages=HELLO, stream=True, **SHORT),
        request("/v1/completions", prompt="a", seed=2),
        request("/v1/embeddings", input="a"),
        {"messages": HELLO, "custom_id": 7, **SHORT},
        {"prompt": "a", "seed": 2},
    )
    records = job.run("--ignore-eos", "-c", 40)
    assert [x["custom_id"] for x in records][2:] == ["/v1/embeddings", 7, None]
    assert [(x["response"]["status_code"], x["error"]) for x in records] == [(200, None)] * 5
    chat, text, embedding, short_chat, short_text = (x["response"]["body"] for x in records)
    for body in (chat, short_chat):
        expected = model.chat(HELLO, ignore_eos=True, **SHORT).text
        assert ChatCompletion.model_validate(body).choices[0].message.content == expected
    for body, count in ((text, 16), (short_text, 39)):
        expected = model.generate("a", ignore_eos=True, seed=2, max_tokens=count).text
        assert Completion.model_validate(body).choices[0].text == expected
    assert embedding["data"][0]["embedding"] == model.embed("a").tolist()


def test_options_hold_where_a_line_leaves_them_unset(job):
    job.write({"prompt": "a"}, {"prompt": "a", "max_tokens": 1, "logit_bias": {"98": 100}})
    job.arguments.insert(1, "-m")
    job.run("-n", 3, "-l", "97+100")
    assert job.texts() == ["aaa", "b"]


def test_a_constraint_for_every_line_that_has_none(job):
    job.write({"prompt": "a"}, {"messages": HELLO}, {"prompt": "a", "json_schema": {"const": 7}})
    records = job.run("--regex=No", "-rea", "off")
    text, chat, own = (x["response"]["body"]["choices"][0] for x in records)
    assert (text["text"], chat["message"]["content"], own["text"]) == ("No", "No", "7")


def test_bad_lines_get_error_records(job):
    bad = {
        '{"prompt": ': "invalid JSON",
        "[1]": "object",
        '{"custom_id": 1e999}': "prompt",
        '{"text": "a"}': "prompt",
        '{"url": "/v1/images", "body": {}}': "url",
        '{"url": "/v1/completions", "body": "a"}': "body",
        json.dumps({"prompt": "x" * 2000}): "context",
        json.dumps({"prompt": "x" * (17 << 20)}): "8 MiB",
        '{"custom_id": "mine", "prompt": "a", "top_p": 2}': "top_p",
    }
    job.write(THREE[0], "", *bad, THREE[1])
    first, *failures, last = job.run()
    assert (first["error"], last["error"], last["line"]) == (None, None, 12)
    for number, (record, cause) in enumerate(zip(failures, bad.values(), strict=True), start=3):
        assert (record["line"], record["response"]) == (number, None)
        assert record["error"]["message"].startswith(f"line {number}: ")
        assert cause in record["error"]["message"]
    assert failures[-1]["custom_id"] == "mine"
    assert "9 of the lines" in job.said


def test_a_file_saved_on_windows(job):
    job.write(*THREE)
    ids, texts = [record["id"] for record in job.run()], job.texts()
    clean = job.source.read_text()
    job.target.unlink()
    job.source.write_bytes(clean.strip().replace("\n", "\r\n \r\n").encode("utf-8-sig"))
    assert ([record["id"] for record in job.run()], job.texts()) == (ids, texts)
    job.source.write_bytes(clean.encode("utf-16"))
    assert "UTF-16" in job.refusal()
    job.source.write_bytes(gzip.compress(clean.encode()))
    assert "gzipped" in job.refusal()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_it_resumes_after_being_stopped(job, long_job, stop, status):
    with job.started() as process:
        job.wait_for_records(20, process)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
    kept = job.target.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") + 1 < len(long_job)
    job.run()
    assert job.target.read_bytes().startswith(kept)
    assert job.texts() == long_job


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process")
def test_it_resumes_after_a_full_disk(job, model):
    texts = [model.generate(x["prompt"], **SHORT).text for x in THREE]
    job.write(*THREE)
    with started(*job.arguments, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}) as process:
        process.rlimit(psutil.RLIMIT_FSIZE, (600, 600))
        assert f"error: cannot write {job.target}" in process.communicate()[1]
    assert job.target.stat().st_size == 600
    job.run()
    assert job.texts() == texts


def test_it_resumes_from_any_cut_and_after_lines_are_added(job):
    job.write(*THREE)
    job.run()
    whole, texts = job.target.read_bytes(), job.texts()
    second = whole.index(b"\n") + 1
    for cut in (1, second - 1, second, second + 20, second + 100):
        job.target.write_bytes(whole[:cut])
        job.run()
        assert job.texts() == texts
    job.write(*THREE, THREE[0])
    assert len({record["id"] for record in job.run()}) == 4
    assert job.texts() == [*texts, texts[0]]
    assert "Wrote 1 " in job.said


def test_it_never_overwrites_other_results(job):
    job.write(*THREE)
    job.run()
    assert "other options" in job.refusal("--temp", 0)
    for lines in (THREE[:2], THREE[::-1], [*THREE[:2], {"prompt": "d"}], []):
        job.write(*lines)
        assert "does not come from" in job.refusal()
    job.write(*THREE)
    job.target.write_bytes(job.target.read_bytes().replace(b'"response"', b"?", 1))
    assert "damaged" in job.refusal()
    for content in (b"My notes", b"\n", b'{"id":"mine"}', job.source.read_bytes()):
        job.target.write_bytes(content)
        assert "does not come from" in job.refusal()


def test_what_changes_no_answer_may_change_between_runs(job, path):
    job.write(THREE[0])
    job.run()
    job.write(*THREE)
    job.arguments[1] = str(path.parent / ".." / path.parent.name / path.name)
    assert len(job.run("--draft", 0, "-c", 64, "-t", 2)) == 3


def test_an_output_of_the_first_release_resumes(job, path):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    job.write('{"prompt": "a"}', THREE[1])
    stamp = digest(f'{{"max_tokens": 2, "model": "{path}", "temperature": 0.0}}')
    name = "batch_req_" + digest('1 {"prompt": "a"}')
    job.target.write_text(f'{{"id":"{name}","line":1,"job":"{stamp}","error":null}}\n')
    assert len(job.run("-n", 2, "--temp", 0)) == 2


def test_one_job_at_a_time(job):
    job.write(*THREE)
    with Job(job.source, job.target, {}):
        assert "another job" in job.refusal()


def test_wrong_arguments(job, tmp_path):
    assert "No such file" in job.refusal()
    assert not job.target.exists()
    job.write(*THREE)
    assert "--ray" in job.refusal("--workers", 2)
    assert "top_p" in job.refusal("--top-p", 2)
    assert main(job.arguments[:3]) == main([*job.arguments[:3], "-"]) == 2
    assert main([*job.arguments[:3], str(tmp_path)]) == 1
    job.arguments[3] = str(job.source)
    assert "is the input" in job.refusal()


def test_a_slow_line_holds_back_only_so_many(job, monkeypatch):
    monkeypatch.setattr(runner, "MAX_HELD_BYTES", 100_000)
    job.write(*range(1000))
    begun, during = [], []

    async def answer(line):
        begun.append(line.number)
        if line.number == 1:
            for _ in range(1000):
                await asyncio.sleep(0)
            during.extend(begun)
        return {"error": None, "response": "x" * 900}

    with Job(job.source, job.target, {}) as opened:
        asyncio.run(runner.run(opened, answer, 4, lambda done, total: None))
    assert 90 < len(during) < 110
    assert [record["line"] for record in job.records()] == list(range(1, 1001))


def test_it_imports_neither_the_server_nor_ray():
    check = "import prism.batch, sys; assert not {'fastapi', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
