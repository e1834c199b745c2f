"""What --data makes of files and folders."""

import json
from pathlib import Path

import numpy
import pytest
import soundfile
from PIL import Image

from freezecli.base.errors import UsageError
from freezecli.core.examples import Medium, Text
from freezecli.data import finding, media
from freezecli.data.texts import read_texts

TEXTS = [Text("Héllo, world; again"), Text('a "quoted" word')]
CHAT = [{"role": "user", "content": "Hi"}]


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_texts(Path(name)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '\ufeffHéllo, world; again \r\n\r\na "quoted" word'),
        ("a.txt", 'Héllo, world; again\ra "quoted" word\r'),
        ("a.jsonl", '\ufeff{"id": 1, "Text": "H\\u00e9llo, world; again"}\r\n\r\n"a \\"quoted\\" word"'),
        ("a.csv", '\ufeffid, Text ,,\r\n1,"Héllo, world; again",,\r\n,,,\r\n2,"a ""quoted"" word"\r\n'),
        ("a.CSV", 'sep=;\nReviews;\n;\ntext;n\n"Héllo, world; again";1,5\ntext;n\na "quoted" word;2\n'),
        ("a.csv", 'review\nHéllo, world; again\n"a ""quoted"" word"\n'),
        ("a.tsv", 'n\ttext\n1\tHéllo, world; again\n2\ta "quoted" word\n'),
    ],
)
def test_texts_as_people_save_them(name, content):
    assert read(name, content) == TEXTS


def test_pairs_and_chats():
    lines = [{"text": "a", "text_pair": "b"}, ["a", "b"], {"messages": CHAT}, CHAT]

    assert read("a.jsonl", "\n".join(map(json.dumps, lines))) == 2 * [Text("a", "b")] + 2 * [
        Text(messages=(("user", "Hi"),))
    ]
    assert read("a.csv", 'label,sentence2,sentence1\n1,"b\r\nc",a') == [Text("a", "b\nc")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "héllo".encode("cp1252"), "a.txt is not UTF-8 text: the byte 0xe9"),
        ("a.txt", "hello".encode("utf-16-le"), "as UTF-16 has"),
        ("a.csv", "hello".encode("utf-16"), "a.csv is not UTF-8 text: it is UTF-16"),
        ("a.csv", "id;review\n1;good", "no column `text`, but id, review"),
        ("a.csv", "Shop\nid,review\n1,good\n2,bad", "no column `text`, but id, review"),
        ("a.csv", "text,label\nfine,1\ngood, really,1", "a.csv:3 has 3 cells"),
        ("a.csv", 'text,label\n"open,1\nfine,1', "a.csv:2 is not CSV"),
        ("a.jsonl", '"a"\n{"text": 3}', "a.jsonl:2 holds 3"),
        ("a.jsonl", '"a"\n{"text"', "a.jsonl:2 is not JSON"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_the_sample_is_from_the_whole_file_and_does_not_depend_on_its_order():
    lines = [str(number) for number in range(1000)]
    Path("a.txt").write_text("\n".join(lines * 2))
    Path("b.txt").write_text("\n".join(reversed(lines)))

    first, second = (finding.draw([Path(name)], Medium.TEXT, 40).examples for name in ("a.txt", "b.txt"))

    assert first == second and len(set(first)) == 40
    assert 350 < numpy.mean([int(text.first) for text in first]) < 650


def test_pictures_come_upright_and_in_eight_bits():
    pixels = numpy.arange(6, dtype=numpy.uint8).reshape(2, 3) * 50
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    Image.fromarray(pixels).save("turned.png", exif=exif)
    Image.fromarray(pixels.astype(numpy.uint16) * 257).save("deep.png")
    Path("cut.png").write_bytes(Path("deep.png").read_bytes()[:50])

    assert (media.read_picture(Path("turned.png"), 3) == numpy.rot90(pixels, -1)[..., None]).all()
    assert media.read_picture(Path("deep.png"), 1).tolist() == pixels[..., None].tolist()
    assert media.read_picture(Path("deep.png"), 3, (4, 5)).shape == (4, 5, 3)
    with pytest.raises(UsageError, match=r"the picture cut\.png"):
        media.read_picture(Path("cut.png"), 3)


def test_sounds_come_in_one_channel_at_the_models_rate():
    tone = numpy.sin(2 * numpy.pi * 440 * numpy.arange(88200) / 44100)
    soundfile.write("tone.flac", numpy.stack([0.2 * tone, 0.6 * tone], 1), 44100)

    sound = media.read_sound(Path("tone.flac"), 16000, most_seconds=1)

    wanted = 0.4 * numpy.sin(2 * numpy.pi * 440 * numpy.arange(16000) / 16000)
    numpy.testing.assert_allclose(sound[200:-200], wanted[200:-200], atol=1e-3)
