"""Each caption is encoded once, whatever else changes in the data."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from scm.data import prompts
from scm.errors import UserError

WIDTH = 256
CAPTIONS = [str(index) for index in range(10)]


class FakeEncoder:
    """Encodes the text of a number as that number, and records its calls."""

    def __init__(self, text_digest="first", before_encode=lambda text: None):
        self.base = SimpleNamespace(text_digest=text_digest)
        self.family = SimpleNamespace(tokens=0, text=lambda: {"text": (WIDTH,)})
        self.before_encode = before_encode
        self.texts = []
        self.load_count = 0

    @contextmanager
    def loaded(self, device, precision):
        self.load_count += 1
        yield lambda texts: map(self.encode_text, texts)

    def encode_text(self, text):
        self.before_encode(text)
        self.texts.append(text)
        return np.full(WIDTH, float(text), np.float16)


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch):
    monkeypatch.setenv("SCM_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr(prompts, "TEXTS_PER_PART", 4)


def assert_embeddings(result, captions):
    assert result.written() == captions
    assert result.rows(slice(None)).tolist() == [[float(caption)] * WIDTH for caption in captions]


def encode_captions(captions, encoder):
    result = prompts.encoded(captions, encoder, torch.device("cpu"), "fp16")
    assert_embeddings(result, captions)
    return result


def count_cached_rows():
    return sum(path.stat().st_size for path in Path("cache").rglob("*.bin")) / (2 * WIDTH)


def test_editing_one_caption_encodes_and_stores_only_that_one():
    first = encode_captions(CAPTIONS, FakeEncoder())
    encode_captions(["99", *CAPTIONS[:0:-1], "99"], encoder := FakeEncoder())
    assert encoder.texts == ["99"] and count_cached_rows() == 11
    assert_embeddings(first, CAPTIONS)


def test_cached_captions_do_not_load_the_encoder():
    encode_captions(CAPTIONS, FakeEncoder())
    encode_captions(CAPTIONS[2:5], encoder := FakeEncoder())
    assert encoder.load_count == 0


def test_each_set_of_text_encoders_has_its_own_table():
    encode_captions(CAPTIONS, FakeEncoder())
    encode_captions(CAPTIONS[:3], encoder := FakeEncoder("second"))
    assert encoder.texts == CAPTIONS[:3]
    assert count_cached_rows() == len(CAPTIONS) + 3


def test_a_deleted_table_is_encoded_again():
    encode_captions(CAPTIONS, FakeEncoder())
    next(Path("cache").rglob("*.bin")).unlink()
    encode_captions(CAPTIONS, encoder := FakeEncoder())
    assert encoder.texts == CAPTIONS


def test_an_interruption_loses_only_the_part_in_progress():
    def interrupt_at_six(text):
        if text == "6":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode_captions(CAPTIONS, FakeEncoder(before_encode=interrupt_at_six))
    encode_captions(["99"], FakeEncoder())
    encode_captions([*CAPTIONS, "99"], encoder := FakeEncoder())
    assert encoder.texts == CAPTIONS[4:]


def test_concurrent_callers_share_the_parts():
    barrier = threading.Barrier(3, timeout=60)
    encoders = [FakeEncoder(before_encode=lambda text: text in ("0", "4", "8") and barrier.wait()) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(encode_captions, [CAPTIONS] * 3, encoders))
    assert sorted(text for encoder in encoders for text in encoder.texts) == CAPTIONS


def test_a_non_finite_embedding_is_rejected_with_its_caption():
    with pytest.raises(UserError, match="caption 'inf' holds a NaN or an infinity"):
        encode_captions(["1", "inf"], FakeEncoder())
