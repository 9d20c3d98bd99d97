import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import qat
from qat.tuning.data_files import DataFile

SPEC = tf.TensorSpec([None, 4, 6, 3], name="image")
AS_IS = qat.Preprocessing(mean=0)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)


def read(path, how=AS_IS, spec=SPEC, samples=100):
    data = DataFile(path, [spec], how, samples)
    return np.concatenate([batch[0] for batch in data]), data.labels


def test_a_folder_as_people_keep_it(tmp_path):
    grey, alpha = PIXELS[1, ..., 0], np.dstack([PIXELS[2], np.full([4, 6], 255, np.uint8)])
    turned = Image.Exif()
    turned[274] = 6
    files = {
        "cat/a.PNG": (PIXELS[0], {}),
        "cat/more/b.Bmp": (grey, {}),
        "dog/c.png": (alpha, {}),
        "dog/d.png": (np.rot90(PIXELS[3]), {"exif": turned}),
    }
    for name, (pixels, options) in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name, **options)
    for stray in ("cat/Thumbs.db", "cat/._a.PNG", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    x, labels = read(tmp_path, qat.Preprocessing(mean=[1, 2, 3], std=2, bgr=True))
    expected = np.stack([PIXELS[0], np.dstack([grey] * 3), PIXELS[2], PIXELS[3]])
    expected = (expected[..., ::-1] - np.float32([1, 2, 3])) / 2
    found = {(label, image.tobytes()) for label, image in zip(labels, x, strict=True)}
    assert found == {(index // 2, image.tobytes()) for index, image in enumerate(expected)}

    with pytest.raises(qat.QatError, match="--mean and --std"):
        read(tmp_path, qat.Preprocessing())
    with pytest.raises(qat.QatError, match="--resize"):
        read(tmp_path, spec=tf.TensorSpec([None, 5, 5, 3]))
    cropped = read(
        tmp_path / "dog", qat.Preprocessing(mean=0, resize="crop"), tf.TensorSpec([None, 4, 4, 3])
    )[0]
    assert PIXELS[2, :, 1:5].astype(np.float32).tobytes() in {image.tobytes() for image in cropped}
    (tmp_path / "dog/e.jpg").write_bytes(b"\xff\xd8 cut short")
    with pytest.raises(qat.QatError, match=r"cannot read the image .*e\.jpg"):
        read(tmp_path)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays(order, save, tmp_path):
    save(tmp_path / "d.npz", x=np.array(PIXELS, ">f8", order=order), y=np.arange(5))
    x, labels = read(tmp_path / "d.npz", qat.Preprocessing(), samples=3)
    np.testing.assert_array_equal(x, PIXELS[labels])
    assert labels.tolist() == [0, 1, 3]
    filled = read(tmp_path / "d.npz", spec=tf.TensorSpec([4, 4, 6, 3]))[0]
    np.testing.assert_array_equal(filled, PIXELS[[0, 1, 2, 3, 4, 4, 4, 4]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS[:0] / 1}, "empty"),
        ({"x": PIXELS[0] / 1}, r"has shape \(4, 6, 3\)"),
        ({"x": PIXELS / 1, "y": [1]}, "differ in length"),
        ({"x_train": PIXELS, "x_test": PIXELS}, "name them after the inputs"),
        ({"x": PIXELS}, "--mean and --std"),
        ({"x": np.array([{}])}, "not numbers"),
    ],
)
def test_arrays_that_do_not_fit(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(qat.QatError, match=message):
        read(tmp_path / "d.npz", qat.Preprocessing())


def test_missing_empty_and_cut_data(tmp_path):
    np.save(tmp_path / "d.npy", PIXELS)
    (tmp_path / "d.npy").write_bytes((tmp_path / "d.npy").read_bytes()[:-9])
    for name, message in (("d.npy", "cut short"), ("none", "does not exist"), ("", "no images")):
        with pytest.raises(qat.QatError, match=message):
            read(tmp_path / name)


def test_only_the_image_among_several_inputs_is_scaled(tmp_path):
    np.savez(tmp_path / "d.npz", image=PIXELS, extra=(extra := np.arange(5.0)[:, None]))
    specs = [SPEC, tf.TensorSpec([None, 1], name="extra")]
    ((image, kept),) = DataFile(tmp_path / "d.npz", specs, qat.Preprocessing(std=255), 9)
    np.testing.assert_allclose(image, PIXELS / 255, rtol=1e-6)
    np.testing.assert_array_equal(kept, extra)
