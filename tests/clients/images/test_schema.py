import os
import random
import shutil
import tomllib
from collections import Counter

import numpy as np
import pytest
import torch

from fedcore.api import InputError, Schema
from fedcore.trusted import examples
from fedcore_clients.images import Images
from fedcore_clients.pictures import pixels
from fedcore_clients.schemas.images import ImagesSchema
from fedcore_clients.schemas.text import TextSchema
from tests.clients.images.samples import bars, save, write_folder, write_idx

APP = Images(classes=["across", "down"], size=16, channels=1)
FLAT, IDX = ImagesSchema(layout="flat"), ImagesSchema(layout="idx")
needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def write_patients(folder, names, each=2):
    """Every patient has images in both classes. Each image is filled with its patient's number."""
    for number, name in enumerate(names):
        for image in range(each):
            save(folder / APP.classes[image % 2] / name / f"{image}.png", np.full((4, 4), number, np.uint8))
    return folder


def drafted(path, **given):
    text, notes = ImagesSchema.draft(path, given)
    return ImagesSchema(**tomllib.loads(text)), " ".join(notes)


def sides(app, path):
    split = examples.split(examples.load(app, path)[0], 0.5, 0, "a")
    return [side.batch(torch.arange(len(side)))[0][:, 0, 0, 0].tolist() for side in (split.train, split.test)]


@pytest.mark.parametrize("app", [APP, APP.bind(ImagesSchema(), private=True)], ids=["simulated", "deployed"])
def test_a_patient_is_on_one_side_of_the_split_across_classes_and_depths(tmp_path, app):
    write_patients(tmp_path, [f"p{number}" for number in range(20)], each=4)
    for number in range(20):
        save(tmp_path / "down" / f"P{number}" / "visit 2" / "0.png", np.full((4, 4), number, np.uint8))
    train, test = sides(app, tmp_path)
    assert train and test and not set(train) & set(test)
    assert Counter(app.load(tmp_path).units).most_common()[-1][1] == 5


def test_a_simulation_or_the_owner_can_say_that_subfolders_are_no_patients_and_a_servers_job_cannot(tmp_path):
    write_patients(tmp_path, "abc")
    apart = APP.model_copy(update={"patient": "image"})
    assert apart.load(tmp_path).units is None
    assert APP.bind(ImagesSchema(patient="image"), private=True).load(tmp_path).units is None
    for private in (True, False):
        assert len(set(apart.bind(ImagesSchema(), private).load(tmp_path).units)) == 3


@pytest.mark.parametrize(("names", "each"), [(["2023", "2024"], 20), (["train", "test"], 2)])
def test_a_simulation_asks_about_subfolders_that_look_like_batches_and_a_draft_keeps_them_whole(tmp_path, names, each):
    write_patients(tmp_path, names, each)
    with pytest.raises(InputError, match=r'(?s)may be batches or sites.*patient = "folder".*patient = "image"'):
        APP.load(tmp_path)
    assert len(set(APP.model_copy(update={"patient": "folder"}).load(tmp_path).units)) == 2
    assert len(APP.model_copy(update={"patient": "image"}).load(tmp_path).keys) == 2 * each
    schema, notes = drafted(tmp_path)
    assert schema.groups_examples() and "--patient image" in notes and 'are "across", "down".' in notes
    assert not drafted(tmp_path, patient="image")[0].groups_examples()


def test_a_run_that_began_before_subfolders_were_patients_reads_each_image_alone(tmp_path):
    data = APP._for_first_split().load(write_patients(tmp_path, ["2023", "2024"], each=20))
    assert data.units is None and len(data.examples) == 40


def test_many_patients_with_many_images_each_raise_no_question(tmp_path):
    assert len(set(APP.load(write_patients(tmp_path, "abcdefghij", each=20)).units)) == 10


def test_the_keys_of_the_split_depend_on_no_option(tmp_path):
    other = Images(classes=["down", "across"], size=20, channels=3)
    for path in (write_folder(tmp_path / "folder", 6), write_idx(tmp_path, *bars(6))):
        assert len(set(APP.load(path).keys)) == 6
        assert APP.load(path).keys == other.load(path).keys


def test_a_draft_fits_its_data_and_names_the_unit(tmp_path):
    found = {
        write_folder(tmp_path / "flat"): ("flat", "image"),
        write_patients(tmp_path / "nested", "ab"): ("nested", "patient's folder"),
        write_idx(tmp_path, *bars(700)): ("idx", "image"),
    }
    for path, (layout, unit) in found.items():
        assert ImagesSchema.recognises(path)
        schema, _ = drafted(path)
        schema.check(path)
        assert (schema.layout, schema.unit(), schema.most_images) == (layout, unit, 2000 if layout == "idx" else 1000)
    assert drafted(tmp_path / "flat", patient="folder", most_images=7)[0] == ImagesSchema(most_images=7)


def test_options_that_make_no_sense_for_images_are_refused_with_the_cure(tmp_path):
    folder = write_folder(tmp_path / "folder")
    with pytest.raises(InputError, match="Leave out --encoding"):
        drafted(folder, reading={"encoding": "cp1252"})
    with pytest.raises(InputError, match="Use --patient folder"):
        drafted(folder, patient="patient_id")
    with pytest.raises(InputError, match="Use --patient image"):
        drafted(write_idx(tmp_path, *bars(2)), patient="folder")


def test_other_data_is_not_taken_for_images(tmp_path):
    (write_folder(tmp_path / "project") / "pyproject.toml").touch()
    save(tmp_path / "notes" / "figures" / "plot.png", bars(1)[0][0])
    for number in range(5):
        (tmp_path / "notes" / "figures" / f"{number}.csv").write_text("a,b\n")
    (tmp_path / "data.bin").write_bytes(bytes(range(256)))
    (tmp_path / "empty").mkdir()
    for name in ("project", "notes", "data.bin", "empty", "absent", "notes/figures/0.csv"):
        assert not ImagesSchema.recognises(tmp_path / name)


@pytest.mark.parametrize("schema", [Schema(), TextSchema()])
def test_a_schema_of_another_kind_is_refused(schema):
    with pytest.raises(InputError, match=f'kind is "{schema.kind}"'):
        APP.bind(schema, private=False)


def test_a_subclass_with_a_loader_of_its_own_may_read_data_that_fedcore_cannot():
    class Scans(Images):
        def load(self, path):
            return path

    app = Scans(**dict(APP))
    assert app.bind(Schema(), private=True).load("scans") == "scans"
    with pytest.raises(InputError, match='kind is "text"'):
        app.bind(TextSchema(), private=True)


def test_memory_is_judged_from_the_public_bound_and_never_from_the_count(tmp_path, monkeypatch):
    folder, file = write_folder(tmp_path / "folder", 6), write_idx(tmp_path, *bars(6, side=8))
    monkeypatch.setattr(pixels, "MAX_BYTES", 5 * 16 * 16)
    for layout, path in (("flat", folder), ("idx", file)):
        with pytest.raises(InputError, match="the 6 images that the schema allows"):
            APP.bind(ImagesSchema(layout=layout, most_images=6), private=True)
        outgrown = ImagesSchema(layout=layout, most_images=5)
        assert len(APP.bind(outgrown, private=True).load(path).examples) == 6
        with pytest.raises(InputError, match="set most_images = 1000"):
            outgrown.check(path)


def test_no_usable_image_gives_empty_tensors_of_the_usual_kind(tmp_path):
    (tmp_path / "empty").mkdir()
    app = Images(classes=[7, 8], size=[16, 20], channels=3)
    none, some = write_idx(tmp_path, *bars(0), part="none"), write_idx(tmp_path, *bars(3))
    for schema, path in ((FLAT, tmp_path / "empty"), (FLAT, write_folder(tmp_path / "a")), (IDX, none), (IDX, some)):
        schema.check(path)
        inputs, targets = (bound := app.bind(schema, private=True)).load(path).examples.tensors
        assert (inputs.shape, inputs.dtype, targets.dtype) == ((0, 3, 16, 20), torch.uint8, torch.int64)
        assert bound.readable(path) == {"images": 0}


def test_the_owner_sees_what_share_a_job_can_use_and_is_told_what_was_left_out(tmp_path):
    write_folder(tmp_path, 6)
    (tmp_path / "down" / "cut.png").write_bytes(b"\x89PNG")
    for name in ("slanted/1.png", "loose.png", "down/patient/1.png"):
        save(tmp_path / name, bars(1)[0][0])
    FLAT.check(tmp_path)
    app = APP.bind(FLAT, private=True)
    assert app.readable(tmp_path) == {"images": pytest.approx(0.6)}
    data = app.load(tmp_path)
    assert len(data.examples) == 6
    assert all(name in " ".join(data.notes) for name in ("cut.png", "slanted", "loose.png", "patient"))
    with pytest.raises(InputError, match="draft the schema again"):
        APP.bind(FLAT, private=False).load(tmp_path)


def rows(data):
    inputs, targets = data.examples.tensors
    names = data.keys if data.units is None else data.units
    return Counter(zip(names, map(bytes, inputs.flatten(1).numpy()), targets.tolist(), strict=True))


def draw_app(draw, classes):
    options = {"size": draw.randint(1, 20), "channels": draw.choice([1, 3]), "network": "linear"}
    return Images(classes=draw.sample(classes, 2), patient=draw.choice([None, "folder", "image"]), **options)


def add_something(draw, root, place):
    """An image, a broken one or a link, at `place`."""
    place.parent.mkdir(parents=True, exist_ok=True)
    kind = draw.choice(["image", "image", "image", "cut", "empty", "loop", "repeat", "dangling"])
    if kind in ("image", "cut", "empty"):
        whole = save(place, bars(1, draw.randrange(10**6), draw.randint(5, 30))[0][0]).read_bytes()
        place.write_bytes({"image": whole, "cut": whole[:50], "empty": b""}[kind])
    else:
        others = sorted(root.glob("*/*"))
        targets = {"loop": [root, root.parent, place.parent, place], "repeat": others or [root], "dangling": ["gone"]}
        place.symlink_to(draw.choice(targets[kind]))


@needs_links
@pytest.mark.parametrize("seed", range(40))
def test_folders_that_differ_by_one_unit_give_examples_that_differ_by_that_unit_alone(tmp_path, seed):
    draw, root, labels = random.Random(seed), tmp_path / "data", ["a", "b", "c"]
    schema = draw.choice([ImagesSchema(), ImagesSchema(), ImagesSchema(patient="image"), FLAT])
    root.mkdir()
    for number in range(draw.choice([0, 1, 12, 12])):
        add_something(draw, root, root / draw.choice(labels) / draw.choice(["", "m", "n"]) / f"{number}.png")
    apps = [draw_app(draw, [*labels, "new"]).bind(schema, private=True) for _ in range(4)]
    schema.check(root)
    before = [rows(app.load(root)) for app in apps]

    # One name sorts before all the others, and one after.
    name = draw.choice(["!", "z"])
    for number in range(5 if schema.groups_examples() else 1):
        folder = name if schema.groups_examples() else draw.choice(["", "m"])
        add_something(draw, root, root / draw.choice([*labels, "new"]) / folder / f"{name}{number}.png")
    schema.check(root)
    for app, old in zip(apps, before, strict=True):
        new = rows(app.load(root))
        added = {unit for unit, *_ in new - old}
        assert not old - new and len(added) <= 1 and not added & {unit for unit, *_ in old}


@pytest.mark.parametrize("seed", range(10))
def test_idx_files_that_differ_by_one_image_give_examples_that_differ_by_it_alone(tmp_path, seed):
    draw = random.Random(seed)
    images = bars(draw.choice([1, 9]), seed)[0]
    labels = np.array([draw.choice([0, 1, 2, 255]) for _ in images], np.uint8)
    gone = draw.randrange(len(images))
    more = write_idx(tmp_path, images, labels, "more")
    fewer = write_idx(tmp_path, np.delete(images, gone, 0), np.delete(labels, gone), "fewer")
    IDX.check(more), IDX.check(fewer)
    app = draw_app(draw, [0, 1, 2]).bind(IDX, private=True)
    new, old = rows(app.load(more)), rows(app.load(fewer))
    assert not old - new and (new - old).total() == (str(labels[gone]) in app.classes)


@needs_links
def test_under_dp_a_link_to_another_patient_repeats_nobody_and_one_to_another_disk_is_followed(tmp_path):
    root = write_patients(tmp_path / "data", "bc")
    shutil.move(root / "down", tmp_path / "disk")
    (root / "down").symlink_to(tmp_path / "disk")
    (root / "down" / "a").symlink_to(tmp_path / "disk" / "b")
    (root / "across" / "copy.png").symlink_to(root / "across" / "b" / "0.png")
    assert list(Counter(APP.bind(ImagesSchema(), private=True).load(root).units).values()) == [2, 2]
