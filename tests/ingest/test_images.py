import io
import os
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from trainport.images import BadImage, decode_image, fingerprint, list_folder, read_header


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


RED = encoded(Image.new("RGB", (8, 6), "red"))
NOISE = np.random.default_rng(0).integers(0, 256, (256, 256, 3), dtype=np.uint8)
PHOTO = encoded(Image.fromarray(NOISE), "JPEG")
PETS = {"cat/1.png": RED, "cat/2.JPG": PHOTO, "dog/1.png": RED}


def files(*names):
    return dict.fromkeys(names, RED)


def written(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tarred(contents, mode="w:gz", link=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in contents.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
        if link:
            info = tarfile.TarInfo("cat/link.png")
            info.type, info.linkname = tarfile.SYMTYPE, str(link)
            tar.addfile(info)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "pixel"),
    [
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("RGB", (4, 4), "blue").quantize()), (0, 0, 255)),
        (encoded(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (encoded(Image.new("L", (4, 4), 90), "BMP"), (90, 90, 90)),
        (encoded(Image.new("I;16", (4, 4), 0x4000)), (64, 64, 64)),
        (encoded(Image.new("F", (4, 4), 0.25), "TIFF"), (64, 64, 64)),
    ],
    ids=["cmyk", "rgba", "grey alpha", "palette", "clear palette", "grey", "16 bits", "float"],
)
def test_every_mode_decodes_to_the_colour_that_it_shows(data, pixel):
    image = decode_image(data)
    assert image.mode == "RGB"
    assert image.getpixel((1, 1)) == pytest.approx(pixel, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_rotated_photo_comes_out_upright(kind):
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (0, 0, 10, 10))
    exif[0x0112] = 6
    data = encoded(image, kind, exif=exif)
    assert decode_image(data).size == read_header(data)[:2] == (20, 40)
    assert min(decode_image(data).getpixel((17, 2))) > 200


def test_a_size_hint_shrinks_a_jpeg_but_not_below_the_hint():
    assert decode_image(PHOTO, 50).size == (64, 64)


def test_too_many_pixels_and_formats_off_the_list_are_not_decoded():
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + RED[24:29]
    with pytest.raises(BadImage, match="pixels"):
        decode_image(RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:])
    with pytest.raises(BadImage, match="is not JPEG"):
        decode_image(encoded(Image.new("RGB", (4, 4)), "PCX"))


@pytest.mark.parametrize(
    ("mode", "values", "greys"),
    [
        ("F", [0.2, 0.8], [51, 204]),
        ("F", [0.8, 1.5], [0, 255]),
        ("F", [-3e-4, 2e-4, 7e-4], [0, 128, 255]),
        ("I;16", [40, 200], [40, 200]),
        ("I;16", [30_000, 30_020, 30_100], [0, 51, 255]),
        ("I;16", [0x1000, 0xF000], [16, 239]),
        ("I", [100_000, 400_000], [64, 255]),
    ],
)
def test_deep_images_share_one_scale_that_tells_them_apart(read, zipped, mode, values, greys):
    images = [encoded(Image.new(mode, (4, 4), value), "TIFF") for value in values]
    manifest = read(zipped({f"{n}/a.tif": image for n, image in enumerate(images)})).manifest
    decoded = [decode_image(image, levels=manifest.images.levels) for image in images]
    assert [image.getpixel((1, 1))[0] for image in decoded] == pytest.approx(greys, abs=1)
    assert manifest.format_version == 2


def test_a_hot_pixel_or_a_nan_does_not_set_the_scale(read, zipped):
    dim, bright = Image.new("F", (64, 64), 40), Image.new("F", (64, 64), 200)
    dim.putpixel((0, 0), 60_000)
    bright.putpixel((0, 0), float("nan"))
    stored = read(zipped({"a/1.tif": encoded(dim, "TIFF"), "b/1.tif": encoded(bright, "TIFF")}))
    assert stored.manifest.images.levels == (0, 255)


def test_a_set_that_is_all_but_black_is_named(read, zipped):
    dark = encoded(Image.new("RGB", (4, 4), (0, 1, 3)))
    assert "dark_images" in read(zipped({"a/1.png": dark, "b/1.png": dark})).warnings
    assert read(zipped({"a/1.png": dark, "b/1.png": RED})).warnings == {}


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ([(256, 64)] * 2, "crops 75%, on average, off 2 of the 2 images"),
        ([(32, 64), (64, 64), (64, 64), (64, 32)], "crops 50%, on average, off 2 of the 4 images"),
    ],
)
def test_a_warning_says_how_much_is_cropped(read, zipped, sizes, said):
    images = {f"{n}/a.png": encoded(Image.new("L", size, 200)) for n, size in enumerate(sizes)}
    assert said in read(zipped(images)).warnings["images_cropped"]


@pytest.mark.parametrize(
    "broken", [["train/a", "train/b"], ["train/b"]], ids=["every class", "one class"]
)
def test_classes_lost_to_broken_images_are_blamed_on_those(refusal, zipped, broken):
    contents = files("train/a/1.png", "train/b/1.png") | {f"{c}/1.png": b"no" for c in broken}
    message = refusal(zipped(contents))
    assert f"'{broken[0]}/1.png', as it is not JPEG" in message
    assert "folder" not in message


def test_wrappers_and_junk_make_no_difference(read, zipped):
    junk = ["__MACOSX/cat/1.png", "cat/._1.png", ".DS_Store", "dog/Thumbs.db"]
    contents = files(*junk, ".ipynb_checkpoints/1.png") | dict(reversed(PETS.items()))
    wrapped = {f"data/pets/{name}": content for name, content in contents.items()}
    for upload in (zipped(PETS), zipped(wrapped), tarred(wrapped)):
        stored = read(upload)
        index, pack = stored.index, (stored.folder / "images.bin").read_bytes()
        spans = zip(index["offset"], index["size"], strict=True)
        assert [pack[start : start + size] for start, size in spans] == list(PETS.values())
        assert (index["label"], stored.warnings) == (["cat", "cat", "dog"], {})
        facts = stored.manifest.images
        assert (facts.width, facts.height, facts.grey) == (8, 6, False)


def test_half_a_jpeg_and_other_files_are_skipped_by_name(read, zipped):
    broken = {"dog/half.jpg": PHOTO[: len(PHOTO) // 2], "dog/empty.png": b"", "dog/notes": b"hi"}
    stored = read(zipped(PETS | broken))
    assert stored.manifest.rows == 3
    assert "'dog/half.jpg'" in stored.warnings["bad_images"]
    assert "'dog/empty.png'" in stored.warnings["bad_images"]
    assert "'dog/notes'" in stored.warnings["other_files"]


def test_warnings_are_capped(read, zipped):
    stored = read(zipped(PETS | {f"dog/{n}.jpg": b"" for n in range(500)}))
    assert stored.warnings["bad_images"].endswith("and 490 more.")


@pytest.mark.parametrize("held_out", ["val", "Valid", "validation", "test", "seg_test/seg_test"])
def test_held_out_classes_are_matched_by_name(read, zipped, held_out):
    names = ["train/1/a.png", "train/10/a.png", "train/2/a.png", f"{held_out}/10/b.png"]
    stored = read(zipped(files(*names)))
    assert stored.manifest.classes == ["1", "2", "10"]
    assert stored.manifest.images.validation_counts == {"10": 1}
    assert (stored.index["label"][-1], stored.index["split"][-1]) == ("10", "validation")


@pytest.mark.parametrize(
    "layout",
    ["{Split}Images/{label}", "Pets{Split}/{label}", "{split}_set/{label}", "{label}/{split}"],
)
def test_parts_are_found_however_they_are_named_and_nested(read, zipped, layout):
    names = [
        layout.format(split=split, Split=split.title(), label=label) + "/a.png"
        for split in ("train", "test")
        for label in ("cat", "dog")
    ]
    manifest = read(zipped(files(*names))).manifest
    assert manifest.classes == ["cat", "dog"]
    assert manifest.images.validation_counts == {"cat": 1, "dog": 1}


def test_test_is_a_class_inside_train_and_in_doubt_outside(read, refusal, zipped):
    names = ["exam/a.png", "quiz/a.png", "test/a.png"]
    assert "into a folder `train`" in refusal(zipped(files(*names)))
    inside = files(*(f"train/{name}" for name in names))
    assert read(zipped(inside)).manifest.classes == ["exam", "quiz", "test"]


def test_test_is_left_out_beside_val_and_a_train_can_be_a_class(read, zipped):
    names = [f"{split}/{label}/a.png" for split in ("train", "val", "test") for label in "ab"]
    stored = read(zipped(files(*names)))
    assert stored.manifest.rows == 4
    assert "'test' (2 images)" in stored.warnings["unused_folders"]
    assert read(zipped(files("train/a.png", "bus/a.png"))).manifest.classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.png", "b.png"], "no class folders"),
        (["pets/cat/a.png", "pets/cat/b.png"], "only the class 'cat'"),
        (["train/a.png", "test/b.png"], "hold no training classes"),
        (["train/a/1.png", "train/b/1.png", "val/c/1.png"], "training lacks: 'c'"),
    ],
)
def test_a_layout_without_usable_classes_is_refused(refusal, zipped, names, cause):
    assert cause in refusal(zipped(files(*names)))


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [("gbk", ["小狗", "小猫"]), ("utf-8", ["狗", "猫"]), ("cp850", ["Käfer", "Vögel"])],
)
def test_names_without_a_stated_encoding_give_the_right_classes(read, zipped, encoding, classes):
    names = [name.encode(encoding) for name in classes]
    stand_ins = [letter * len(name) for letter, name in zip("XY", names, strict=True)]
    content = zipped(files(*(f"{stand_in}/a.png" for stand_in in stand_ins)))
    for stand_in, name in zip(stand_ins, names, strict=True):
        content = content.replace(f"{stand_in}/a.png".encode(), name + b"/a.png")
    assert read(content).manifest.classes == classes


def test_links_and_climbing_names_are_ignored(read, zipped, tmp_path):
    outside = written(tmp_path, files("outside.png")) / "outside.png"
    link = zipfile.ZipInfo("cat/link.png")
    link.external_attr = 0o120777 << 16
    contents = PETS | files("../../up.png")
    for upload in (zipped(contents | {link: str(outside)}), tarred(contents, link=outside)):
        stored = read(upload)
        assert stored.index["path"] == list(PETS)
        assert "cat/link.png" in stored.warnings["unsafe_members"]
        assert not list(stored.folder.parents[1].rglob("up.png"))


def test_a_zip_that_states_too_many_files_is_refused_before_they_are_listed(
    refusal, zipped, monkeypatch
):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)  # So that it gets a zip64 end record.
    content = zipped({"a": "", "b": ""})
    two, many = struct.pack("<QQ", 2, 2), struct.pack("<QQ", 2_000_001, 2_000_001)
    assert "several files" in refusal(content)
    assert "more than 2,000,000 files" in refusal(content.replace(two, many))


def test_a_tar_cut_between_two_members_is_refused(refusal):
    whole = tarred(files("a/1.png", "b/1.png", "c/1.png"), mode="w")
    assert "cut short" in refusal(whole[: 4 * tarfile.BLOCKSIZE])


def test_a_folder_is_read_in_place_without_links_that_leave_it(read, tmp_path):
    folder = written(tmp_path / "pets", PETS)
    outside = written(tmp_path / "outside", files("a.png"))
    (folder / "cat/out.png").symlink_to(outside / "a.png")
    (folder / "bird").symlink_to(outside)
    (folder / "cat/loop").symlink_to(folder)
    (folder / "dog/same.png").symlink_to("1.png")
    stored = read(folder)
    assert list(stored.manifest.files) == ["index.parquet", "listing.json"]
    assert stored.index["path"] == [*PETS, "dog/same.png"]
    assert stored.manifest.fingerprint == fingerprint(list_folder(folder))


def test_the_fingerprint_follows_every_change_but_junk(tmp_path):
    seen = [fingerprint(list_folder(written(tmp_path, PETS)))]
    assert fingerprint(list_folder(written(tmp_path, files("cat/.DS_Store")))) == seen[0]
    for change in (
        lambda: written(tmp_path, files("dog/2.png")),
        lambda: (tmp_path / "dog/2.png").rename(tmp_path / "cat/3.png"),
        lambda: os.utime(tmp_path / "cat/3.png", (0, 0)),
        lambda: (tmp_path / "dog/1.png").unlink(),
    ):
        change()
        seen.append(fingerprint(list_folder(tmp_path)))
    assert len(set(seen)) == 5


def test_prediction_takes_unlabelled_images_in_their_order(read, refusal, zipped):
    index = read(zipped(files("b.png", "x/a.png")), purpose="prediction").index
    assert (index["path"], index["label"]) == (["b.png", "x/a.png"], [None, None])
    assert (read(PHOTO, purpose="prediction").folder / "images.bin").read_bytes() == PHOTO
    broken = zipped({"a.png": RED, "b.jpg": PHOTO[:999]})
    assert "'b.jpg' cannot be read" in refusal(broken, purpose="prediction")
