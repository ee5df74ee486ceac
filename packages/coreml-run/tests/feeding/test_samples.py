"""Data files, in the forms that people save them."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from run_packages import classifier, dense, encoder, write_lines

from coreml_run import read_samples
from manifest_common import Row, ToolError, read_rows

X = np.arange(96, dtype=np.float32).reshape(3, 32)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    return {
        make.__name__: make(folder / f"{make.__name__}.mlpackage")
        for make in (dense, classifier, encoder)
    }


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npz", lambda path: np.savez(path, x=X)),
        ("x.npz", lambda path: np.savez(path, X)),
        ("x.npz", lambda path: np.savez_compressed(path, x=X[:, None])),
        ("x.npz", lambda path: np.savez(path, x=np.asfortranarray(X.astype(">f8")))),
        ("x.npy", lambda path: np.save(path, X)),
        ("x.jsonl", lambda path: write_lines(path, *({"x": row} for row in X.tolist()))),
        ("x.jsonl", lambda path: write_lines(path, *({"x": [row]} for row in X.tolist()))),
    ],
)
def test_each_form_of_arrays_gives_the_same_samples(tmp_path, packages, name, save):
    save(tmp_path / name)
    samples = read_samples(tmp_path / name, packages["dense"])
    np.testing.assert_array_equal([sample["x"] for sample in samples], X[:, None])
    assert samples[-1]["x"][0, 0] == samples[1:][1]["x"][0, 0] == 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_text_files(tmp_path, packages, encoding):
    path = tmp_path / "x.jsonl"
    path.write_bytes(f"\r\n{json.dumps({'x': X[1].tolist()})}\r\n\r\n".encode(encoding))
    (sample,) = read_samples(path, packages["dense"])
    np.testing.assert_array_equal(sample["x"], X[1:2])


def test_flat_ids_are_rows_and_nested_ones_are_named_inputs(tmp_path, packages, caplog):
    rows = write_lines(tmp_path / "rows.jsonl", {"input_ids": [1, 2]}, {"input_ids": [1] * 9})
    assert read_samples(rows, packages["encoder"])[0] == Row([1, 2], [1, 1])
    assert len(read_samples(read_rows(rows), packages["encoder"])) == 2
    assert "1 of 2 rows" in caplog.text and "cut to 8 tokens" in caplog.text
    named = write_lines(
        tmp_path / "named.jsonl", {"input_ids": [[1] * 8], "attention_mask": [[0] * 8]}
    )
    assert read_samples(named, packages["encoder"])[0]["attention_mask"].shape == (1, 8)


def false_header(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 32)}
        np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    ("package", "name", "save", "message"),
    [
        (
            "dense",
            "x.npz",
            lambda p: np.savez(p, x=X[:, :5]),
            r"x.npz, sample 1: .* takes \[1, 32\]",
        ),
        ("dense", "x.npz", lambda p: np.savez(p, y=X), "no input 'y'"),
        ("dense", "x.npz", lambda p: np.savez(p, x=X[:0]), "no samples"),
        ("dense", "x.npz", lambda p: np.savez(p, x=np.array([{}])), "only plain numbers"),
        ("dense", "x.npz", lambda p: p.write_bytes(b"PK\x03\x04cut"), "cannot read"),
        ("dense", "x.npz", false_header, "has 0 bytes"),
        ("dense", "x.jsonl", lambda p: p.write_text("\nx,y\n"), "line 2 is not valid JSON"),
        ("dense", "x.jsonl", lambda p: write_lines(p, {"x": [None] * 32}), "array of numbers"),
        ("dense", "x.jsonl", lambda p: p.touch(), "no samples"),
        ("dense", "x.png", lambda p: p.touch(), "suits a model with one image input"),
        ("encoder", "x.jsonl", lambda p: write_lines(p, {"input_ids": [50]}), "past the model's"),
        (
            "encoder",
            "x.npz",
            lambda p: np.savez(p, input_ids=X[:, :8], attention_mask=X[:2, :8]),
            "different numbers of samples",
        ),
        ("classifier", "x.png", lambda p: p.write_bytes(b"text"), "cannot read .* as an image"),
        ("classifier", "x.jsonl", lambda p: write_lines(p, {"image": "a.png"}), "does not exist"),
        (
            "classifier",
            "x.npz",
            lambda p: np.savez(p, np.full((6, 8, 3), 0.5)),
            "whole pixel values",
        ),
        ("classifier", "x.HEIC", lambda p: p.touch(), "convert it to JPEG"),
        ("classifier", "x.tiff", lambda p: Image.new("F", (8, 6)).save(p), "no known range"),
        ("classifier", "photos", lambda p: p.mkdir(), "holds no images"),
    ],
)
def test_data_that_does_not_fit_is_refused(tmp_path, packages, package, name, save, message):
    save(tmp_path / name)
    with pytest.raises(ToolError, match=message):
        read_samples(tmp_path / name, packages[package])


def test_a_folder_of_images_in_any_mode(tmp_path, packages, caplog):
    grey = Image.new("RGB", (20, 20), (128, 128, 128))
    for mode in ("RGB", "RGBA", "L", "CMYK"):
        grey.convert(mode).save(tmp_path / f"{mode}.TIFF")
    grey.quantize().save(tmp_path / "palette.png")
    for name in ("deep.png", "deep.ppm"):
        Image.fromarray(np.full((20, 20), 128 * 256, np.uint16)).save(tmp_path / name)
    (tmp_path / "._resource-fork.png").write_bytes(b"junk")
    (tmp_path / "labels.txt").touch()
    images = [sample["image"] for sample in read_samples(tmp_path, packages["classifier"])]
    assert [(image.size, image.getpixel((0, 0))) for image in images] == [((8, 6), (128,) * 3)] * 7
    assert "left out 1 of the files" in caplog.text


def test_a_photo_is_turned_upright(tmp_path, packages):
    upright = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    listing = write_lines(tmp_path / "list.jsonl", {"image": "a.png"})
    np.testing.assert_array_equal(
        read_samples(listing, packages["classifier"])[0]["image"], upright
    )


def test_resizing(tmp_path, packages):
    wide = Image.new("RGB", (80, 6), "red")
    wide.paste("blue", (30, 0, 50, 6))
    wide.save(path := tmp_path / "wide.png")
    for resize, corner in (("crop", (0, 0, 255)), ("stretch", (255, 0, 0))):
        (sample,) = read_samples(path, packages["classifier"], resize=resize)
        assert sample["image"].getpixel((0, 0)) == corner
    with pytest.raises(ToolError, match=r"wide.png: .* \[6, 80\]"):
        read_samples(path, packages["classifier"], resize="none")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_pixel_arrays_with_channels_first_or_last(tmp_path, packages, axes):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)
    np.savez(tmp_path / "x.npz", image=pixels.transpose(axes))
    samples = read_samples(tmp_path / "x.npz", packages["classifier"])
    np.testing.assert_array_equal([np.asarray(sample["image"]) for sample in samples], pixels)


def test_an_archive_that_expands_too_far_is_refused(tmp_path, packages, monkeypatch):
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros((2000, 32)))
    assert len(read_samples(tmp_path / "x.npz", packages["dense"])) == 2000
    monkeypatch.setattr("coreml_run.feeding.arrays._FREELY_EXPANDED_BYTES", 10_000)
    with pytest.raises(ToolError, match="expands to 512,128 bytes"):
        read_samples(tmp_path / "x.npz", packages["dense"])
