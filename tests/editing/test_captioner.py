import io
import itertools
import json
import pickle
import re
import threading
import time
from dataclasses import fields

import numpy as np
import pytest
from PIL import Image
from urllib3.util import parse_url

import wdsgen
from tests.caption_server import (
    DROP,
    MODEL,
    Reply,
    caption_server,
    colour_caption,
    completion,
    failure,
    mean_colours,
)
from tests.servers.loopback import HOST, free_port
from tests.videos import numbered_video, numbers_in
from wdsgen import WdsgenError
from wdsgen.editing.captioning import endpoint
from wdsgen.editing.captioning.captioner import Captioner, Refusal, Subject
from wdsgen.editing.captioning.options import CaptionOptions

RED, BLUE = (250, 0, 0), (0, 0, 250)
KEY = "sk-a-key-for-tests"


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    monkeypatch.delenv("WDSGEN_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def server():
    with caption_server() as running:
        yield running


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(endpoint, "RETRIES", 1)
    monkeypatch.setattr(endpoint, "OUTAGE_SECONDS", 0)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def subject(colour=RED, origin="pets/dogs/rex.png", caption=None, meta=None, **members):
    members["png"] = file_of(Image.new("RGB", (32, 24), colour))
    if caption is not None:
        members["caption.txt"] = caption.encode()
    if meta is not None:
        members["json"] = json.dumps(meta).encode()
    return Subject("key", origin, {"__key__": "key", **members}, ["cat", "dog"])


def captioner(url, **options):
    return Captioner(CaptionOptions(**{"endpoint": url, "model": MODEL, **options}))


def run(server, *subjects, **options):
    return list(captioner(server.url, **options).captions(subjects or [subject()]))


def is_red(request):
    return request.pictures[0].getpixel((0, 0))[0] > 200


def test_a_pickled_captioner_captions_the_raw_samples_of_a_set(server, tmp_path):
    for name, colour in {"cat/tom": RED, "dog/rex": BLUE}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        Image.new("RGB", (32, 32), colour).save(tmp_path / "in" / f"{name}.png")
    wdsgen.convert(tmp_path / "in", tmp_path / "set", workers=1)
    dataset = wdsgen.Dataset(tmp_path / "set")
    copy = pickle.loads(pickle.dumps(captioner(server.url, prompt="{class} {folder} {name}")))
    raw = dataset._table.reader.read_raw(np.arange(2), copy.inputs(["image", "cls", "caption"]))
    subjects = [Subject(one["__key__"], dataset.origin(i), one, dataset.classes) for i, one in enumerate(raw)]
    found = dict(zip((one.origin for one in subjects), copy.captions(subjects), strict=True))
    assert found == {"cat/tom.png": "colour 250 0 0", "dog/rex.png": "colour 0 0 250"}
    assert {request.prompt for request in server.requests} == {"cat cat tom", "dog dog rex"}


def test_requests_run_at_once_and_answers_keep_their_order(server):
    together = threading.Barrier(3, timeout=20)

    def first_is_last(request):
        together.wait()
        time.sleep(0.03 * (2 - request.number % 3))

    server.answer = first_is_last
    colours = [(20 * i, 100, 50) for i in range(9)]
    assert run(server, *map(subject, colours), concurrency=3) == [colour_caption(one) for one in colours]


def test_an_endless_stream_is_read_only_a_little_ahead(server):
    taken = itertools.count()
    captions = captioner(server.url, concurrency=2).captions(subject() for _ in taken)
    assert len(list(itertools.islice(captions, 3))) == 3
    captions.close()
    assert next(taken) <= 12


def test_only_options_that_cannot_change_an_answer_affect_nothing():
    idle = {one.name for one in fields(CaptionOptions) if one.metadata["affects"] == "nothing"}
    assert idle == {"endpoint", "concurrency", "timeout"}


@pytest.mark.parametrize(
    "option",
    [{"existing": "keep"}, {"frames": 0}, {"temperature": float("nan")}, {"prompt": " "}, {"model": 7}],
)
def test_a_bad_option_is_refused_by_its_name(option):
    with pytest.raises(WdsgenError, match=f"^{next(iter(option))} must be"):
        CaptionOptions(**option)


@pytest.mark.parametrize(
    ("options", "further"),
    [
        ({}, []),
        ({"existing": "replace", "prompt": "{name} in {folder}"}, []),
        ({"existing": "append"}, ["caption"]),
        ({"prompt": "{caption} {class} {tags}"}, ["caption", "cls", "meta"]),
        ({"prompt": 'Answer as {"a": {"b": 1}}, not {{tags}}'}, []),
    ],
)
def test_inputs_are_only_what_the_caption_depends_on(options, further):
    available = ["latents", "image", "mp4", "video.pages", "caption", "cls", "meta", "loss_mask"]
    assert captioner(None, **options).inputs(available) == ["image", "mp4", *further]


def test_a_set_without_pictures_is_refused():
    with pytest.raises(WdsgenError, match="no pictures or videos"):
        captioner(None).inputs(["latents", "caption"])


def test_the_prompt_has_the_samples_fields_and_their_text_is_no_template(server):
    meta = {"tags": ["a", "{class}"], "scores": {"x": 1.5}, "name": "Rex", "shot by": None}
    prompt = "{caption}|{name}|{folder}|{class}|{tags}|{scores.x}|{meta.name}|{shot by}|"
    prompt += '{no?}|{{name}}|{"a": {"b": 1}}'
    run(server, subject(caption=r"{name} \1 {", meta=meta, cls=b"1"), prompt=prompt)
    assert (
        server.requests[0].prompt == r'{name} \1 {|rex|dogs|dog|a, {class}|1.5|Rex|||{name}|{"a": {"b": 1}}'
    )


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("a, row 1.v2.jpg", "a, row 1.v2|"),
        ("00.tar, cats/tom", "tom|cats"),
        ("data/0.parquet, row 3", "|"),
        ("sample 7", "|"),
    ],
)
def test_name_and_folder_are_those_of_the_pictures_file(server, origin, expected):
    run(server, subject(origin=origin), prompt="{name?}|{folder?}")
    assert server.requests[0].prompt == expected


def test_an_unknown_name_is_refused_with_the_known_ones_before_any_request(server):
    with pytest.raises(WdsgenError, match=r"\{tgs\}.*rex.png lacks.*\{caption\}.*\{tags\}"):
        run(server, subject(meta={"tags": "a"}), prompt="{tgs}")
    assert not server.requests
    for name in ("tags", "class"):
        with pytest.raises(WdsgenError, match=rf"\{{{name}\}}, which no sample has.*\{{folder\}}"):
            captioner(None, prompt=f"{{{name}}}").inputs(["image"])


def test_a_sample_that_lacks_a_key_of_the_others_is_refused_alone(server):
    first, second = run(server, subject(meta={"tags": "a"}), subject(meta={}), prompt="{tags}")
    assert first == colour_caption(RED)
    assert "{tags?}" in second.cause


@pytest.mark.parametrize(
    ("existing", "earlier", "answer", "expected"),
    [
        ("replace", "old", "A dog.", "ohwx, A dog."),
        ("replace", "", "Ohwx sits.", "ohwx sits."),
        ("replace", "", "ohwxy sits", "ohwx, ohwxy sits"),
        ("append", "", "a dog", "ohwx, a dog"),
        ("append", "Old.\n", "A dog.", "ohwx, Old. A dog."),
        ("append", "ohwx, old", "ohwx, a dog", "ohwx, old, a dog"),
    ],
)
def test_the_trigger_comes_first_and_once(server, existing, earlier, answer, expected):
    server.answer = lambda request: answer
    assert run(server, subject(caption=earlier), trigger="ohwx", existing=existing) == [expected]


def test_a_picture_is_sent_upright_small_and_without_tags(server):
    image, exif = Image.new("RGB", (400, 200), BLUE), Image.Exif()
    image.paste(RED, (0, 0, 200, 200))
    exif.update({0x0112: 6, 0x013B: "the owner"})
    run(server, Subject("k", "a.jpg", {"jpg": file_of(image, "JPEG", exif=exif)}, None), image_size=100)
    (sent,) = server.requests[0].pictures
    assert (sent.format, sent.size, dict(sent.getexif())) == ("JPEG", (50, 100), {})
    assert np.allclose([sent.getpixel((25, 10)), sent.getpixel((25, 90))], [RED, BLUE], atol=5)


@pytest.mark.parametrize(("length", "expected"), [(36, [4, 13, 22, 31]), (3, [0, 1, 2]), (1, [0])])
def test_a_video_is_sent_as_evenly_spaced_frames(server, length, expected):
    run(server, Subject("k", "a.mp4", {"mp4": numbered_video(length)}, None), frames=4, image_size=32)
    (request,) = server.requests
    assert {picture.size for picture in request.pictures} == {(32, 24)}
    assert numbers_in(np.stack(request.pictures).transpose(3, 0, 1, 2)) == expected
    assert ("frames of one video" in request.prompt) == (length > 1)


@pytest.mark.parametrize("members", [{"jpg": b"no"}, {"mp4": b"no"}, {}, {"json": b"{"}])
def test_a_damaged_sample_is_refused_alone(server, members):
    refusal, caption = run(server, Subject("k", "a.jpg", members, None), subject())
    assert isinstance(refusal, Refusal)
    assert caption == colour_caption(RED)


@pytest.mark.parametrize(
    "reply",
    [
        completion("<think>\nhm\n</think>\n\nA dog.\n"),
        completion("hm</think>A dog."),
        completion("<think>hm</think>A dog.<think>or"),
        completion("[THINK]hm[/THINK]A dog."),
        completion("<think>hm</think><answer><|begin_of_box|>A dog.<|end_of_box|></answer>"),
        completion("<|channel|>analysis<|message|>hm<|end|><|channel|>final<|message|>A dog."),
        completion("A dog.", reasoning_content="hm"),
        completion([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A dog."}]),
        completion("A\x00 dog.\ud83d", None),
    ],
)
def test_only_the_answer_itself_is_kept(server, reply):
    server.answer = lambda request: reply
    assert run(server) == ["A dog."]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion("A dog that", "length"), "cut.*--max-tokens"),
        (completion("A dog that", "stop", tokens=1024), "cut"),
        (completion("A dog that", "abort"), "early"),
        (completion(" \n"), "empty"),
        (completion(None), "empty"),
        (completion("<think>hm"), "only thought"),
        (completion("", reasoning="hm"), "only thought"),
        (completion("OHWX."), "only the trigger"),
        (completion("A", "content_filter"), "filter"),
        (completion(None, refusal="I can't"), "filter"),
        (failure(400, "invalid image"), "invalid image"),
        (failure(403, "flagged by moderation"), "moderation"),
        (Reply(400, {"error": "no such picture type"}), "no such picture type"),
        (Reply(200, {"error": {"message": "blocked"}}), "blocked"),
        (failure(500, "the request exceeds the available context size"), "--image-size"),
        (failure(500, "cannot reshape"), "each time.*cannot reshape"),
    ],
)
def test_a_bad_answer_is_a_refusal_of_that_sample_alone(server, reply, cause):
    server.answer = lambda request: reply if is_red(request) else None
    refusal, caption = run(server, subject(RED), subject(BLUE), trigger="ohwx")
    assert re.search(cause, refusal.cause)
    assert caption == f"ohwx, {colour_caption(BLUE)}"


@pytest.mark.parametrize(
    "reply",
    [DROP, failure(503, "Loading"), failure(500, "oops"), Reply(200, {"error": {"code": 502}})],
)
def test_a_temporary_failure_is_retried(server, reply):
    server.answer = lambda request: reply if request.number < 4 else None
    assert run(server) == [colour_caption(RED)]


def test_a_server_that_is_loading_is_waited_for_beyond_the_usual_retries(server, monkeypatch):
    monkeypatch.setattr(endpoint, "RETRIES", 1)
    server.answer = lambda request: failure(503, "Loading model") if request.number < 3 else None
    assert run(server) == [colour_caption(RED)]


def test_the_wait_that_a_rate_limit_asks_for_is_kept(server):
    times = []

    def limited(request):
        times.append(time.monotonic())
        return None if request.number else failure(429, "slow down", headers={"Retry-After": "1"})

    server.answer = limited
    assert run(server) == [colour_caption(RED)]
    assert times[1] - times[0] >= 1


def test_a_request_that_times_out_is_sent_again(server):
    server.answer = lambda request: None if request.number else time.sleep(1)
    assert run(server, timeout=0.3) == [colour_caption(RED)]
    assert len(server.requests) > 1


@pytest.mark.parametrize(
    ("reply", "cure"),
    [
        (failure(500, "image input is not supported - hint: provide the mmproj"), "takes no pictures"),
        (failure(400, "llama is not a multimodal model"), "takes no pictures"),
        (failure(429, "You exceeded your quota", "insufficient_quota"), "no credit"),
        (failure(400, "'temperature' does not support 0.2"), "--temperature"),
        (failure(400, f"Server is pinned to 'x'; requested '{MODEL}'"), "--model.*offers"),
        (failure(400, "nope"), "nope.*test picture"),
        (Reply(200, b"<html>"), "not a chat completion"),
    ],
)
def test_a_fault_of_every_sample_is_raised_at_once_with_its_cure(server, reply, cure):
    server.answer = lambda request: reply
    with pytest.raises(WdsgenError, match=cure):
        run(server)
    assert len(server.requests) <= 2


def counting(answer, tokens_for_a_picture):
    """A server that reports how many tokens each request had."""

    def reply_to(request):
        reply = completion(answer(request))
        tokens = len(request.prompt) + tokens_for_a_picture * len(request.pictures)
        reply.body["usage"]["prompt_tokens"] = tokens
        return reply

    return reply_to


def test_a_text_model_whose_server_drops_the_pictures_gives_no_caption(server):
    server.answer = counting(lambda request: "A made-up caption.", 0)
    with pytest.raises(WdsgenError, match=r"ignores the pictures.*vision model"):
        next(captioner(server.url).captions([subject()] * 3))


@pytest.mark.parametrize(("tokens_for_a_picture", "checks"), [(64, 1), (0, 3)])
def test_a_model_that_sees_is_checked_only_once(server, tokens_for_a_picture, checks):
    server.answer = counting(mean_colours, tokens_for_a_picture)
    used = captioner(server.url)
    for _ in range(2):
        assert list(used.captions([subject()] * 3)) == [colour_caption(RED)] * 3
    assert len(server.requests) == 6 + checks


@pytest.mark.parametrize("status", [400, 500])
def test_a_model_that_insists_on_a_picture_passes_the_check(server, status):
    seeing = counting(mean_colours, 64)
    server.answer = lambda request: seeing(request) if request.pictures else failure(status, "no picture")
    assert run(server) == [colour_caption(RED)]


def test_too_many_frames_are_raised_with_their_cure(server):
    server.answer = lambda request: failure(400, "At most 1 image(s)") if request.pictures[1:] else None
    with pytest.raises(WdsgenError, match="Lower --frames"):
        run(server, subject(), Subject("k", "a.mp4", {"mp4": numbered_video(8)}, None))


@pytest.mark.usefixtures("impatient")
def test_an_outage_ends_in_an_error_after_the_captions_before_it(server):
    server.answer = lambda request: failure(503, "down") if request.number else None
    captions = captioner(server.url, concurrency=1).captions([subject()] * 3)
    assert next(captions) == colour_caption(RED)
    with pytest.raises(WdsgenError, match=r"HTTP 503 \(down\).*run the command again"):
        next(captions)


@pytest.mark.parametrize("model", ["other", None])
def test_a_wrong_model_is_refused_with_those_of_the_server(model):
    with (
        caption_server(models=["a", "b"]) as server,
        pytest.raises(WdsgenError, match=r"--model.*offers a, b"),
    ):
        run(server, model=model)


def test_a_wrong_address_is_refused_with_its_cure(server):
    cures = {
        None: "Pass --endpoint",
        f"http://{HOST}:{free_port()}": "Start the server",
        server.url.removeprefix("http://"): "starts with http",
        server.url.replace("/v1", "/api"): "OpenAI-style API",
        server.url.replace("//", "//me:secret@"): "WDSGEN_API_KEY",
    }
    for url, cure in cures.items():
        with pytest.raises(WdsgenError, match=cure) as caught:
            list(captioner(url).captions([subject()]))
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions", "/v1?api-version=1"])
def test_the_usual_spellings_of_an_address_work(server, path):
    assert run(server, endpoint=server.url.replace("/v1", path)) == [colour_caption(RED)]


def test_the_limit_gets_the_name_that_the_model_wants(server):
    refusal = failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    server.answer = lambda request: refusal if "max_tokens" in request.body else None
    assert run(server, subject(), subject(), concurrency=1, max_tokens=50) == [colour_caption(RED)] * 2
    assert [request.body.get("max_completion_tokens") for request in server.requests] == [None, 50, 50]


def test_the_key_comes_from_the_environment_and_is_never_kept_or_shown(monkeypatch):
    with caption_server(key=KEY) as server:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        with pytest.raises(WdsgenError, match="needs a key: set WDSGEN_API_KEY"):
            run(server)
        assert "authorization" not in server.requests[0].headers

        for wrong in ("sk-wrong", "sk-wrong\nkey"):
            monkeypatch.setenv("WDSGEN_API_KEY", wrong)
            with pytest.raises(WdsgenError, match="WDSGEN_API_KEY") as caught:
                run(server)
            assert "sk-wrong" not in str(caught.value)

        monkeypatch.setenv("WDSGEN_API_KEY", KEY + "\n")
        used = captioner(server.url)
        assert list(used.captions([subject()])) == [colour_caption(RED)]
        assert KEY.encode() not in pickle.dumps(used)


def test_openais_key_is_chosen_only_for_openais_host(monkeypatch):
    """No request is made."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert endpoint.api_key(parse_url("https://api.openai.com/v1")) == KEY
    for url in ("http://api.openai.com/v1", "https://api.openai.com.invalid/v1"):
        assert not endpoint.api_key(parse_url(url))


def test_the_key_does_not_follow_a_redirect_to_another_server(server, monkeypatch):
    monkeypatch.setenv("WDSGEN_API_KEY", KEY)
    with caption_server() as other:
        server.answer = lambda request: Reply(307, headers={"Location": f"{other.url}/chat/completions"})
        assert run(server) == [colour_caption(RED)]
    assert KEY in server.requests[0].headers["authorization"]
    assert "authorization" not in other.requests[0].headers


def test_a_servers_words_are_short_and_safe_to_print(server, monkeypatch):
    monkeypatch.setenv("WDSGEN_API_KEY", KEY)
    server.answer = lambda request: failure(400, f"\x1b[2Jbad\r\n{KEY} " + "x" * 9000)
    with pytest.raises(WdsgenError, match="bad") as caught:
        run(server)
    message = str(caught.value)
    assert message.isprintable() and KEY not in message and len(message) < 600
