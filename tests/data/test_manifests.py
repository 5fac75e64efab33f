"""Tests reading and writing CSV manifests."""

import csv
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_losses

import reid_dist
from reid_dist import UserError
from reid_dist.data.datasets import manifest
from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.layouts import read_dataset_index

CELL_TEXT = st.text("abXY019 ,;'\"-=+@é李", min_size=1, max_size=6).map(str.strip).filter(bool)
UNESCAPED_CELL_TEXT = CELL_TEXT.filter(lambda cell: not cell.startswith("'"))
SPLIT_NAMES = st.sampled_from(["train", "query", "gallery"])


def read_rows(path):
    return sorted(
        (image.removeprefix(f"{path.parent}/"), identity, camera, split)
        for split, images in read_dataset_index(path).splits.items()
        for image, identity, camera in zip(
            images.paths, images.identities.tolist(), images.cameras.tolist(), strict=True
        )
    )


@given(st.lists(st.tuples(UNESCAPED_CELL_TEXT, UNESCAPED_CELL_TEXT, SPLIT_NAMES), min_size=1, max_size=6), st.data())
def test_csv_dialect_and_formatting_do_not_change_the_rows(tmp_path_factory, labels, data):
    def draw_option(*options):
        return data.draw(st.sampled_from(options))

    rows = [(f"day {index}/crop.jpg", *label) for index, label in enumerate(labels)]
    convert_case = draw_option(str.lower, str.upper, str.title)
    padding_format = draw_option("{}", " {} ", "{}\xa0")
    path_separator = draw_option("/", "\\")
    column_order = data.draw(st.permutations(range(draw_option(4, 5))))
    table = [[*map(convert_case, manifest.COLUMNS[:4]), "Notes"]]
    table += [
        [
            draw_option("", "./") + path.replace("/", path_separator),
            identity,
            camera,
            convert_case(split),
            "two\nlines, ok",
        ]
        for path, identity, camera, split in rows
    ]
    file = io.StringIO()
    writer = csv.writer(
        file, delimiter=draw_option(*",;\t"), lineterminator=draw_option("\n", "\r\n"), quoting=draw_option(0, 1)
    )
    writer.writerows(draw_option([], [["Crops: path and identity"], []], [["", "", ""]]))
    for row in [table[0], *data.draw(st.permutations(table[1:]))]:
        writer.writerow([padding_format.format(row[index]) for index in column_order] + draw_option([], ["", ""]))
        writer.writerows(draw_option([], [[]], [["", "", "", ""]]))
    path = tmp_path_factory.getbasetemp() / "any dialect.csv"
    path.write_bytes(file.getvalue().encode(draw_option("utf-8", "utf-8-sig")))
    assert read_rows(path) == sorted(rows)


@given(st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=6))
def test_written_manifest_round_trips_and_contains_no_formula(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    rows = [(f"/crops/{index}.jpg", *label) for index, label in enumerate(labels)]
    manifest.write_manifest(path, {"train": create_image_set(*zip(*rows, strict=True))})
    assert read_rows(path) == [(*row, "train") for row in rows]
    with path.open(encoding="utf-8-sig") as file:
        assert not any(cell[0] in "=+-@" for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize(
    "header",
    [
        "img_path,pid,camid,label",
        "Filename,Label,Camera ID,x",
        "file,id,cam,x",
        "path,identity,camera,id",
        "image,individual_id,camera,width",
    ],
)
def test_column_aliases_are_recognized(tmp_path, header):
    (tmp_path / "m.csv").write_text(f"{header}\na.jpg,7,2,0\n{header}\n")
    assert read_rows(tmp_path / "m.csv") == [("a.jpg", "7", "2", "all")]


@pytest.mark.parametrize(("frames", "header_suffix"), [([30, 0], ",frame"), (None, "")])
def test_frame_column_round_trips_and_is_written_only_when_known(tmp_path, frames, header_suffix):
    images = create_image_set(["/a.jpg", "/b.jpg"], ["x", "x"], frames=frames)
    manifest.write_manifest(path := tmp_path / "m.csv", {"train": images})
    assert path.read_text("utf-8-sig").splitlines()[0] == "path,identity,camera,split" + header_suffix
    assert read_dataset_index(path).splits["train"].frames.tolist() == (frames or [-1, -1])


def test_minus_one_zero_and_leading_zeros_are_identities(tmp_path):
    (tmp_path / "m.csv").write_text("Path, Identity, Camera ID\na.jpg, -1, 01\nb.jpg, 0, 1\nc.jpg, 007, NA\n")
    assert read_rows(tmp_path / "m.csv") == [
        ("a.jpg", "-1", "01", "all"),
        ("b.jpg", "0", "1", "all"),
        ("c.jpg", "007", "NA", "all"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"crop;who\na.jpg;1", "no header with the columns path and identity.*Found: 'crop', 'who'"),
        (b"id,filename,label\n1,a.jpg,1", "two identity columns, 'id' and 'label'"),
        (b"path,identity\n", "lists no images"),
        (b"path,identity,identity\na.jpg,1,2", "two identity columns"),
        (b"path,identity\na.jpg,1\nb.jpg,", "line 3: the identity is empty"),
        (b"title\npath,identity\na.jpg,Doe, Jo", "line 3: there are more cells than columns"),
        (b"path,identity,camera\na.jpg,1,x\nb.jpg,1,", "line 3: the camera is empty"),
        (b"path,identity,split\na.jpg,1,\nb.jpg,1,query", "line 3: the split is given, but"),
        (b"path,identity,split\na.jpg,1,trian", "line 2: the split is 'trian'"),
        (b'path,identity\na.jpg,"1\nb.jpg,2\nc.jpg,3', "unclosed quote"),
        (b'path,identity,notes\na.jpg,1,"tall\nb.jpg,2,\nc.jpg,3,', "unclosed quote"),
        (b"path,identity,frame\na.jpg,1,left.png", "line 2: the frame is 'left.png', not a non-negative.*Rename"),
        (b"path,identity,frame\na.jpg,1,-1", "line 2: the frame is '-1'"),
        (b"path,identity,frame\na.jpg,1,1.000", "line 2: the frame is '1.000'"),
        (b"path,identity,frame\na.jpg,1,3\nb.jpg,1,", "line 3: the frame is empty"),
        (b'path,identity,bbox\na.jpg,1,"[1, 2, 3, 4]"', "line 2: there is a bounding box in 'bbox'.*Crop"),
        (b"path,identity,X,Y,W,H\na.jpg,1,1,2,3,4", "bounding box in 'X', 'Y', 'W', 'H'"),
        (b"path,identity,x1,y1,x2,y2\na.jpg,1,,,,\nb.jpg,1,1,2,3,4", "line 3: there is a bounding box in 'x1'"),
        (b"path,identity,bb_left,bb_top,bb_width,bb_height\na.jpg,1,1,2,3,4", "bounding box in 'bb_left'"),
        (b"FileName,Path,ID\na.jpg,/site/7,7", "line 2: the path '/site/7' is not an image.*in 'FileName'"),
        (b"path,identity\nC:\\crops\\a.jpg,1", "Windows drive"),
        ("path,identity\na.jpg,Zoë".encode("cp1252"), "CSV UTF-8"),
        ("path,identity\na.jpg,1".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_malformed_manifest_is_rejected_with_the_cause(tmp_path, content, message):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(UserError, match=f"m.csv.*{message}"):
        read_dataset_index(tmp_path / "m.csv")


def test_oversized_manifest_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "m.csv").open("wb") as file:
        file.truncate(manifest.MAX_BYTES + 1)
    with pytest.raises(UserError, match="larger than the manifest size limit of 2 GB"):
        read_dataset_index(tmp_path / "m.csv")


DIRECTORY_NAMES = st.text(st.sampled_from("a 1\\\n\r\t%'=\",;é\u0301\xa0\udce9"), min_size=1, max_size=5)


@given(st.lists(DIRECTORY_NAMES, min_size=1, max_size=4))
def test_written_manifest_round_trips_for_any_directory_name(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "any name.csv"
    rows = [(f"/crops/{name}/{index}.jpg", name, "") for index, name in enumerate(names)]
    manifest.write_manifest(path, {"train": create_image_set(*zip(*rows, strict=True))})
    assert read_rows(path) == sorted((*row, "train") for row in rows)


@pytest.mark.slow
def test_one_long_identity_does_not_multiply_memory_usage(tmp_path):
    rows = (f"{index}.jpg,{index // 20 if index else 'x' * 2000}\n" for index in range(10_000))
    (tmp_path / "m.csv").write_text("path,identity\n" + "".join(rows))
    tracemalloc.start()
    try:
        assert reid_dist.inspect(tmp_path / "m.csv")["train"]["identities"] == 401
        assert tracemalloc.get_traced_memory()[1] < 20e6  # one fixed-width copy would allocate 80 MB
    finally:
        tracemalloc.stop()


def test_manifest_with_only_missing_files_reports_how_paths_are_resolved(tmp_path, run_cli):
    (tmp_path / "m.csv").write_text("path,identity\n" + "".join(f"{index}.jpg,{index % 9}\n" for index in range(90)))
    status, _, stderr = run_cli("inspect", tmp_path / "m.csv")
    assert (status, stderr.count("No such file")) == (2, 3)
    assert "paths are relative to the manifest's directory" in stderr


def test_manifest_and_directory_produce_the_same_losses(dataset_copy, tiny_recipe, finished_run, tmp_path):
    split_by_directory = {"bounding_box_train": "Train", "query": "Query", "bounding_box_test": "Gallery"}
    rows = [
        f"{path.parent.name}\\{path.name};{path.name[:4]};{path.name[5:7]};{split_by_directory[path.parent.name]}\r\n"
        for path in dataset_copy.glob("*/*")
    ]
    (dataset_copy / "list.csv").write_text("PATH;IDENTITY;CAMERA;SPLIT\r\n" + "".join(rows), "utf-8-sig")
    assert reid_dist.train(tiny_recipe, data=dataset_copy / "list.csv", out=tmp_path / "run")["queries"] == 36
    assert read_losses(tmp_path / "run") == read_losses(finished_run)
