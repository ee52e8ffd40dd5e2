"""Class folders and label files as people have them. Each image's name gives away its truth."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.io import savemat

from lightning_tricks.data import ImageData
from lightning_tricks.reporting.publish import save_figure
from tests.helpers import write_images

pytestmark = pytest.mark.filterwarnings("ignore:In .*:UserWarning")
PETS = {"c1": "cat", "c2": "cat", "d1": "dog", "d2": "dog"}


def images(folder, names=PETS, suffix=".jpg"):
    rng = np.random.default_rng(list(str(folder).encode()))
    for name in names:
        path = Path("set", folder, f"{name}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(path, "png")


def class_folders(*folders):
    for folder in folders:
        for name, label in PETS.items():
            images(f"{folder}/{label}", [name])


def write(name, text, encoding="utf-8"):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


def rows(pattern, labels=PETS):
    return "".join(pattern.format(*pair) + "\n" for pair in labels.items())


def read(**options):
    """Return each split's labels by the images' paths without suffix."""
    data = ImageData("set", val_fraction=0, **options)
    found = {}
    for split in data.splits:
        listed = data.listed(split)
        names = np.array(data.class_names)
        found[split] = {
            str(Path(path).relative_to("set").with_suffix("")): "+".join(
                names[label > 0] if data.multi_label else [names[label]]
            )
            for path, label in zip(listed.images, listed.labels, strict=True)
        }
    return found


def pets(folder, in_classes=False):
    return {str(Path(folder, label * in_classes, name)): label for name, label in PETS.items()}


@pytest.mark.parametrize(
    ("train", "held", "split"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("training_set", "test_set", "test"),
        ("archive/xray/train", "archive/xray/val", "val"),
        ("Train/images", "eval/images", "val"),
        ("trainData", "hold-out", "test"),
    ],
)
def test_split_folders_are_never_classes(train, held, split):
    class_folders(train, held)
    if train.startswith("seg"):
        images("seg_pred/seg_pred")
    assert read() == {"train": pets(train, True), split: pets(held, True)}


@pytest.mark.parametrize(
    "folders",
    [
        ["train_images", "test_images"],
        ["cat", "dog", "test"],
        ["data/cat", "data/dog", "test_set/cat", "test_set/dog"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
    ],
)
def test_classes_that_look_like_splits_stop_until_a_flag_settles_it(folders):
    for folder in folders:
        images(folder)
    with pytest.raises(ValueError, match=r"`images`|`labels`"):
        read()
    classes = sorted({folder.split("/")[0] for folder in folders})
    assert ImageData("set", images=".").class_names == classes
    restored = ImageData("set")
    restored.load_state_dict(ImageData("set", images=".").state_dict())
    assert len(restored.listing["train"]) == 4 * len(folders)


@pytest.mark.parametrize("names", [["invalid", "valid"], ["bus", "train"], ["mug", "test tube"]])
def test_classes_may_share_a_word_with_a_split(names):
    for name in names:
        images(name)
    assert ImageData("set").class_names == names


def test_the_summary_says_how_the_folder_was_read(caplog):
    class_folders("train", "val", "eval")
    images("test")
    with caplog.at_level("INFO"), pytest.warns(UserWarning, match="set/eval"):
        ImageData("set").setup("fit")
    assert caplog.messages[-1].splitlines() == [
        "Data in set: class folders",
        "  train    4 image(s), from train",
        "  val      4 image(s), from val",
        "  classes  2: cat, dog",
        "  size     8x8, colour",
        "  Folders left out, because they are no split: 1",
        "  Folders left out, because they have no labels: 1",
    ]


def test_a_file_that_is_linked_into_validation_does_not_train():
    class_folders("train", "val")
    Path("set/val/cat/linked.jpg").symlink_to("../../train/cat/c1.jpg")
    assert sorted(read()["train"]) == ["train/cat/c2", "train/dog/d1", "train/dog/d2"]


ONE_HOT = {name: "1, 0" if label == "cat" else "0, 1" for name, label in PETS.items()}
TASKS = [
    {
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name}.jpg"},
        "annotations": [
            {"was_cancelled": True, "result": []},
            {"id": 1, "result": [{"from_name": "kind", "value": {"choices": [label]}}]},
        ],
    }
    for name, label in PETS.items()
]
FILES = {
    "ids": ("labels.csv", "id,breed\n" + rows("{},{}")),
    "no header": ("labels.csv", rows("{}.jpg,{}")),
    "label first": ("labels.csv", rows("{1},images/{0}.jpg")),
    "spreadsheet": (
        "labels.csv",
        "\ufeffMy pets;;\r\n;;\r\nFile;Size;Label\r\n" + rows('"{}.JPG";8; {} \r') + ";;\r\n",
    ),
    "notes and totals": (
        "labels.csv",
        "file,dog,note,cat\nc1,0,old,1\nc2,0,,1.00E+00\nd1,1,,0\nd2,1,blurred,0\nTotal,2,,2\n",
    ),
    "tabs": ("train.tsv", "image\tclass\n" + rows("C:\\old\\{}.jpg\t{}")),
    "spaces": ("list.txt", "# made by hand\n" + rows("images/{}.jpg   {}")),
    "numbers and names": (
        "train.csv",
        ",file,class_id,class_name\n0,c1,0,cat\n1,c2,0,cat\n2,d1,1,dog\n3,d2,1,dog\n",
    ),
    "roboflow": ("images/_classes.csv", "filename, cat, dog\n" + rows("{}.jpg, {}", ONE_HOT)),
    "label studio csv": (
        "project-1-at-2024.csv",
        "annotation_id,annotator,kind,id,image,lead_time\n"
        + rows("1,1,{1},1,/data/upload/1/0a1b2c3d-{0}.jpg,2.5"),
    ),
    "label studio json": ("project-1.json", json.dumps(TASKS)),
    "mapping": ("labels.json", json.dumps(PETS)),
    "hugging face": ("metadata.jsonl", rows('{{"file_name": "{}.jpg", "label": "{}"}}')),
}


@pytest.mark.parametrize("kind", FILES)
def test_label_files_are_read(kind):
    images("images", [*PETS, "unnamed"])
    write(*FILES[kind])
    write("README.txt", "Some pets, such as c1.\n")
    write("sample_submission.csv", "id,label\nunnamed,cat\n")
    write("out.csv", "file,class,probability\nimages/unnamed.jpg,cat,0.9\n")
    assert read() == {"train": pets("images")}


def test_kaggles_numbered_images_are_not_confused_between_splits():
    images("train", range(1, 5))
    images("test", range(1, 7))
    write("trainLabels.csv", "id,label\n1,10\n2,2\n3,2\n4,10\n5,2\n")
    write("test.csv", "id\n1\n2\n3\n")
    assert read() == {"train": {"train/1": "10", "train/2": "2", "train/3": "2", "train/4": "10"}}
    assert ImageData("set").class_names == ["2", "10"]
    Path("set/test/1.jpg").unlink()
    write("test.csv", "id,size,label\n1,5,2\n2,6,10\n3,7,10\n")
    assert len(read()["train"]) == 4
    assert read()["test"] == {"test/2": "10", "test/3": "10"}


@pytest.mark.parametrize(
    "files",
    [
        {"all.csv": "id,label,is_valid\nc1,cat,False\nc2,cat,True\nd1,dog,False\nd2,dog,False\n"},
        {"all.csv": "id,label,split\nc1,cat,train\nc2,cat,dev\nd1,dog,train\nd2,dog,train\n"},
        {"train.csv": rows("{},{}"), "val.csv": "c2,cat\n", "whole.csv": rows("{},{}")},
        {"all.csv": "id,label,validation\nc1,cat,no\nc2,cat,yes\nd1,dog,no\nd2,dog,no\n"},
        {"all.csv": "id,label,train,val\nc1,cat,1,0\nc2,cat,0,1\nd1,dog,1,0\nd2,dog,1,0\n"},
        {"labels.csv": rows("{},{}"), "parts.csv": "id,group\nc1,Training\nc2,Validation\n"},
        {"labels.csv": rows("{},{}"), "val.txt": "c2.jpg\n"},
    ],
)
def test_label_files_hold_images_out(files):
    images(".")
    for name, text in files.items():
        write(name, text)
    assert read() == {"train": {"c1": "cat", "d1": "dog", "d2": "dog"}, "val": {"c2": "cat"}}


@pytest.mark.parametrize("text", ["", "id,label\n", "id,label\nc1,\n"])
def test_an_empty_held_out_file_stops(text):
    images("images")
    write("train.csv", "id,label\n" + rows("{},{}"))
    write("val.csv", text)
    with pytest.raises(ValueError, match=r"val\.csv should hold the val split.*`labels`"):
        read()
    assert read(labels="train.csv") == {"train": pets("images")}


def test_a_label_file_beside_class_folders_stops_unless_it_agrees():
    class_folders(".")
    write("labels.csv", "file,label\n" + rows("{}.jpg,{}"))
    assert read() == {"train": pets(".", True)}
    write("labels.csv", "file,label\n" + rows("{}.jpg,{}", PETS | {"c2": "dog"}))
    with pytest.raises(ValueError, match=r"labels\.csv groups.*`labels`.*`folders`"):
        read()
    assert read(labels="folders")["train"]["cat/c2"] == "cat"
    assert read(labels="labels.csv")["train"]["cat/c2"] == "dog"


def test_lists_of_the_splits_take_their_classes_from_the_folders():
    class_folders("images")
    write("meta/train.txt", "cat/c1\ndog/d1\ndog/d2\n")
    write("meta/test.txt", "cat/c2\n")
    with pytest.raises(ValueError, match=r"test\.txt holds out.*`labels`"):
        read()
    found = read(labels="meta")
    assert (len(found["train"]), found["test"]) == (3, {"images/cat/c2": "cat"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val/val_annotations.txt", rows("{}.jpg\t{}\t0\t0\t7\t7")),
        ("val.txt", "c1.jpg 0\nc2.jpg 0\nd1.jpg 1\nd2.jpg 1\n"),
        ("validation_synset_labels.txt", "cat\ncat\ndog\ndog\n"),
        ("devkit/data/ILSVRC2012_validation_ground_truth.txt", "2\n2\n1\n1\n"),
    ],
)
def test_a_flat_validation_folder_is_labelled_by_its_file(name, text):
    class_folders("train")
    images("val/images")
    images("test/images", ["t1"])
    write(name, text)
    write("train/cat/cat_boxes.txt", "c1.jpg\t0\t0\t7\t7\n")
    write("wnids.txt", "dog\ncat\n")
    if "devkit" in name:
        synsets = np.array([(1, "dog"), (2, "cat")], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat("set/devkit/data/meta.mat", {"synsets": synsets})
    assert read() == {"train": pets("train", True), "val": pets("val/images")}


def test_kaggles_imagenet_gives_boxes_with_the_class():
    images("train/n00000001", ["a"])
    images("train/n00000002", ["b"])
    images("val", ["v"])
    write(
        "LOC_val_solution.csv", "ImageId,PredictionString\nv,n00000002 1 2 3 4 n00000002 5 6 7 8 \n"
    )
    assert read()["val"] == {"val/v": "n00000002"}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,tags\nc1,a b\nc2,a\nd1,b\nd2,\n", {}),
        ("id,label\nc1,a b\nc2,a\nd1,b\nd2,\n", {"label_separator": "space"}),
        ("id,label\nc1,a|b\nc2,a\nd1,b\nd2,\n", {}),
        ('id,label\nc1,"a, b"\nc2,a\nd1,b\nd2,\n', {}),
        ("id,label\nc1,\"['a', 'b']\"\nc2,['a']\nd1,['b']\nd2,[]\n", {}),
        ("id,label\nc1,\"('a', 'b')\"\nc2,\"('a',)\"\nd1,[np.str_('b')]\nd2,()\n", {}),
        ("id,label\nc1,\"{'b', 'a'}\"\nc2,{'a'}\nd1,{b}\nd2,set()\n", {}),
        ("id,label\nc1,['a' 'b']\nc2,['a']\nd1,['b']\nd2,[]\n", {}),
        ('id,choice\nc1,"{""choices"": [""a"", ""b""]}"\nc2,a\nd1,b\nd2,\n', {}),
        ("id,a,b\nc1,1,1\nc2,1,0\nd1,0,1\nd2,0,0\n", {}),
        ("id a b\nc1 1 1\nc2 1 -1\nd1 -1 1\nd2 -1 -1\n", {"labels": "labels.csv"}),
        ("id,label\nc1,a\nc2,a\nd1,b\nc1,b\nd2,\n", {"multi_label": True}),
    ],
)
def test_several_labels_are_read(text, options):
    images(".")
    write("labels.csv", text)
    assert read(**options) == {"train": {"c1": "a+b", "c2": "a", "d1": "b", "d2": ""}}


def test_a_name_of_several_words_is_one_class():
    images(".")
    write("labels.csv", 'id,label\nc1,no tumor\nc2,tumor\nd1,"tench, Tinca tinca"\nd2,tumor\n')
    assert ImageData("set").class_names == ["no tumor", "tench, Tinca tinca", "tumor"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\nc1,hot dog\nc2,hot\nd1,dog\n", r"csv:2: 'hot dog' could be.*`multi_label`"),
        ("id,label\nc1,a\nc2,b\nc1,b\n", r"csv:2 calls c1 \['a'\], but .*csv:4.*`multi_label`"),
        ("id,age,sex\nc1,3,f\nc2,4,m\n", r"\['age', 'sex'\].*`label_column`"),
        ("id,label\nc1,cat\nc2,Cat\nd1,dog\n", "says 'cat', but .* says 'Cat'|says 'Cat', but"),
        ("id,label\nc1,cat\nc2,cat.\nd1,dog\n", "Spell them alike"),
        ("id,label\n", "labels.csv has no rows with both"),
        ("id,label\nc1,a,b\nc2,a\nd1,b\n", "csv:2 has 3 cells"),
        ('id,label\nc1,a\nc2,"b\nd1,b\n', "Is a quote open"),
        ("id,a,b\nc1,1,\nc2,0,1\n", "csv:2 says neither 0 nor 1 for 'b'"),
        ("id,label,split\nc1,a,0\nc2,b,1\n", "says '0', which is no split"),
        ("id,label,partition\nc1,a,0\nc2,b,1\n", "says '0', which is no split"),
        ("id,a,b,train\nc1,1,0,1\nc2,0,1,0\n", "'train' could mark a split or a class"),
        ("id,label,valid\nc1,a,1\nc2,b,1\n", "'valid' could mark a split or sound rows"),
        ("id,label\nc1,{'a': 1}\nc2,b\n", "no plain list"),
        ("id,label\nx1,a\nx2,b\n", r"such as 'x2,b'.*such as c1\.jpg"),
        ("id,label\nc1,a\nd1,b\n" + "gone.jpg,a\n" * 6, r"6 image.*is missing"),
        ("id,label\nc1,café\nd1,b\n", "csv:2: this is not UTF-8"),
    ],
)
def test_a_doubtful_label_file_says_why(text, message):
    images(".")
    write("labels.csv", text, "cp1252")
    with pytest.raises(ValueError, match=message):
        read()


def test_numbers_get_their_names_from_a_file():
    images(".")
    write("labels.csv", "id,label\nc1,1.0\nc2,1.0\nd1,0.0\nd2,0.0\n")
    write("classes.txt", "dog\ncat\n")
    assert read(names="classes.txt") == {"train": pets(".")}


def test_a_test_root_may_have_a_label_file():
    class_folders("train")
    images("../other")
    write("../other/labels.csv", rows("{}.jpg,{}"))
    assert ImageData("set", test_root="other").listed("test").labels.tolist() == [0, 0, 1, 1]


def test_a_class_that_came_after_training_is_named_as_such():
    class_folders(".")
    state = ImageData("set").state_dict()
    images("fish")
    data = ImageData("set")
    data.load_state_dict(state)
    with pytest.raises(ValueError, match="'fish', which this run was not trained with"):
        data.setup("fit")


def test_what_our_commands_drew_is_no_class():
    class_folders(".")
    images("generated/0_cat", ["seed_0"], ".png")
    images("cat", ["c1.jpg.boxes"])
    save_figure(Figure((1, 1)), Path("set/plots/curves.png"))
    assert read() == {"train": pets(".", True)}


def test_an_empty_held_out_file_beside_class_folders_stops():
    class_folders(".")
    write("val.txt", "")
    with pytest.raises(ValueError, match=r"val\.txt should hold the val split.*`folders`"):
        read()
    assert read(labels="folders") == {"train": pets(".", True)}


def test_copies_of_one_image_are_named_as_the_reason_for_no_validation():
    for name in "ab":
        images(name, ["0"])
        Path(f"set/{name}/1.jpg").write_bytes(Path(f"set/{name}/0.jpg").read_bytes())
    with pytest.raises(ValueError, match="copies of an image share a side"):
        ImageData("set").val_dataloader()


def test_two_columns_that_name_other_images_stop():
    images(".", range(1, 5))
    write("labels.csv", "id,sku,label\n1,4,a\n2,3,a\n3,2,b\n4,1,b\n")
    with pytest.raises(ValueError, match=r"\['id', 'sku'\].*`image_column`"):
        read()
    assert read(image_column="sku") == {"train": {"1": "b", "2": "b", "3": "a", "4": "a"}}
    summary = ImageData("set", image_column="sku").summary()
    assert summary.format == "a label file (images in column sku, labels in label)"


def test_a_column_called_train_may_be_a_class():
    images(".")
    write("labels.csv", "id,bus,train\nc1,1,0\nc2,0,1\n")
    assert read() == {"train": {"c1": "bus", "c2": "train"}}
    write("labels.csv", "id,bus,train\nc1,1,1\nc2,0,1\n")
    assert read(label_column=["bus", "train"]) == {"train": {"c1": "bus+train", "c2": "train"}}


def test_cubs_split_is_never_passed_over():
    class_folders("images")
    write("train_test_split.txt", "1 1\n2 0\n3 1\n4 1\n")
    with pytest.raises(ValueError, match="seems to hold images out"):
        read()
    write("images.txt", "1 cat/c1.jpg\n2 cat/c2.jpg\n3 dog/d1.jpg\n4 dog/d2.jpg\n")
    with pytest.raises(ValueError, match=r"split\.txt holds out.*`labels`"):
        read()
    assert read(labels="train_test_split.txt")["test"] == {"images/cat/c2": "cat"}


@pytest.mark.parametrize("ending", ["", "_kind"])
def test_numbers_mean_the_folders_of_their_value(ending):
    for number in "123":
        images(f"train/0{number}{ending}", [f"t{number}"])
    images("val", ["v", "w"])
    write("val.csv", "file,label\nv.jpg,1\nw.jpg,2\n")
    if ending:
        with pytest.raises(ValueError, match="'01_kind' or '02_kind'"):
            read()
    else:
        assert read()["val"] == {"val/v": "01", "val/w": "02"}


@pytest.mark.parametrize("pattern", ["{},{}", "{}.0,{}"])
def test_ids_find_their_images_by_value(pattern):
    images(".", ["007", "010", "8"])
    write("labels.csv", "id,label\n" + rows(pattern, {7: "a", 10: "b", 8: "a"}))
    assert read() == {"train": {"007": "a", "010": "b", "8": "a"}}


def test_names_apply_to_class_folders():
    for number in 0, 2, 10:
        images(str(number), ["x"])
    earlier = ImageData("set", val_fraction=0).state_dict()
    write("names.txt", "\n".join("abcdefghijk"))
    assert read(names="names.txt") == {"train": {"0/x": "a", "2/x": "c", "10/x": "k"}}
    restored = ImageData("set", names="names.txt", val_fraction=0)
    restored.load_state_dict(earlier)
    assert restored.listed("train").classes == ["0", "10", "2"]
    write("names.txt", "a\nb\nc\n")
    with pytest.raises(ValueError, match="'10' is neither"):
        read(names="names.txt")


def reported(**options):
    data = ImageData("set", val_fraction=0, **options)
    data.setup("fit")
    return {reason.split(", ")[1]: len(found) for reason, found in data.report.places.items()}


def test_the_report_counts_what_is_left_out_and_nothing_else():
    class_folders("images")
    write("images/cat/download (3)", "")
    write("images/cat/Thumbs.db", "")
    write("test.txt", "cat/c2\n")
    assert reported(labels="test.txt") == {
        "because its name does not end like an image's": 1,
        "because it is also held out": 1,
    }


def test_a_missing_training_image_is_not_its_namesake_in_the_test_folder():
    images("train", [1, 2, 3])
    images("test", [1, 2, 3, 4])
    write("train.csv", ",id,label\n0,1,a\n1,2,b\n2,3,a\n3,4,b\n")
    assert reported() == {"because the image is missing": 1, "because they have no labels": 1}


def test_held_out_images_beyond_the_levels_are_named():
    for folder, start in ("train/a", 1000), ("train/b", 1010), ("val/a", 1005), ("val/b", 20000):
        Path("set", folder).mkdir(parents=True)
        pixels = np.arange(start, start + 64, dtype=np.uint16).reshape(8, 8)
        Image.fromarray(pixels).save(f"set/{folder}/x.png")
    data = ImageData("set")
    with pytest.warns(UserWarning, match=r"clipped.*\(1\):\s+.*x\.png: 20000 to 20063"):
        data.setup("fit")
    with pytest.warns(UserWarning, match="clipped"):
        data.unlabelled_dataloader("set/val/b")


def test_a_file_that_says_more_than_the_class_folders_is_named(tmp_path):
    write_images(tmp_path, {"a": 4, "b": 4})
    rows = [f"{c}/{i}.png,{i % 2},{int(c == 'a')}" for c in "ab" for i in range(4)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,odd,red", *rows]))
    data = ImageData(tmp_path)
    assert data.class_names == ["a", "b"]
    assert "labels.csv, which says more" in data.report.text()
