import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import rows_of
from tests.inputs.transforms.pictures import pages
from tests.media_files import all_frames, number_of, video
from towerfeed import DataError, Feed
from towerfeed import transforms as T

PAGE = pages("media")
FILES = [video(30), video(5, first=100), video(41, first=200), video(7, first=300)]
WHOLE = list(map(all_frames, FILES))
SOURCE = towerfeed.from_arrays({"video": FILES, "label": np.arange(4)})
MIXED = towerfeed.from_arrays({"video": [*FILES[:3], video(20, (64, 40))], "label": np.arange(4)})
DECODE = T.DecodeVideo(3, 3)
CROP = [T.RandomResizedCrop(24), T.RandomHorizontalFlip()]
COLOUR = [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), T.RandAugment()]
LAST = [T.Normalize(0.4, 0.2, layout="CHW"), T.RandomErasing(1.0)]


def first(recipe, source=SOURCE, **options):
    feed = Feed(source, len(source), recipe=recipe, **{"seed": 1} | options)
    return next(feed.numpy()), [row["draws"] for row in feed.explain(0)]


def copied(row, rng):
    return row | {"video": row["video"].copy()}


@pytest.mark.parametrize("evaluate", [False, True])
def test_a_clip_starts_where_the_page_says_and_a_short_one_repeats_its_end(evaluate):
    batch, draws = first(DECODE, evaluate=evaluate)
    assert batch["video"].shape == (4, 3, 48, 80, 3)
    for at, whole in enumerate(WHOLE[row] for row in batch["index"]):
        u = None if evaluate else PAGE.draws(1, "DecodeVideo", 0, at)
        start = PAGE.start(u, len(whole), 7)
        assert draws[at] == {"start": start}
        right = [whole[min(start + 3 * n, len(whole) - 1)] for n in range(3)]
        np.testing.assert_array_equal(batch["video"][at], right)


@pytest.mark.parametrize("between", [[], [T.MapRows(copied)]])
@pytest.mark.parametrize("evaluate", [False, True])
def test_each_frame_gets_what_a_photo_at_that_position_would(between, evaluate):
    steps, (plain, starts) = [*CROP, *COLOUR, *LAST], first(DECODE, evaluate=evaluate)
    batch, draws = first([DECODE, *between, *steps], evaluate=evaluate)
    for frame in range(3):
        photos = towerfeed.from_arrays({"image": plain["video"][plain["index"].argsort(), frame]})
        right, theirs = first(steps, photos, evaluate=evaluate)
        np.testing.assert_array_equal(batch["video"][:, frame], right["image"])
        assert draws == [one | other for one, other in zip(starts, theirs, strict=True)]


@pytest.mark.parametrize("between", [[], [T.MapRows(copied)], [T.RandomApply([T.MapRows(copied)])]])
def test_videos_of_several_sizes_are_cropped_padded_or_named(between):
    assert first([DECODE, *between, *CROP], MIXED)[0]["video"].shape == (4, 3, 24, 24, 3)
    batch, _ = first([DECODE, *between, T.PadImages(multiple=8)], MIXED, evaluate=True)
    assert batch["video"].shape == (4, 3, 64, 80, 3) and not batch["video"][3, :, :, 40:].any()
    assert [number_of(frame[:, :40]) for frame in batch["video"][3]] == [6, 9, 12]
    with pytest.raises(ValueError, match="no fixed size"):
        first([DECODE, *between], MIXED)
    alone = Feed(MIXED, 1, evaluate=True, recipe=[DECODE, *between])
    assert [batch["video"].shape[2:4] for batch in alone] == [(48, 80)] * 3 + [(64, 40)]


def test_views_and_mixing_take_clips():
    views, _ = first([DECODE, T.Views(a=CROP, b=CROP)])
    np.testing.assert_array_equal(views["a"], (plain := first([DECODE, *CROP])[0])["video"])
    assert "video" not in views and (views["a"] != views["b"]).any()
    for layout in "HWC", "CHW":
        steps = [DECODE, *CROP, T.Normalize(layout=layout)]
        (cut, draws), (blend, shares) = (first([*steps, mix(1, 4)]) for mix in (T.CutMix, T.MixUp))
        cut, blend = (np.moveaxis(b["video"], 2, 4 if layout == "CHW" else 2) for b in (cut, blend))
        own, other, (top, left, height, width) = *plain["video"][:2] / 255, draws[0]["box"]
        share = shares[0]["mixup"]
        np.testing.assert_allclose(blend[0], share * own + (1 - share) * other, atol=1e-6)
        box = np.s_[:, top : top + height, left : left + width]
        own[box] = other[box]
        np.testing.assert_allclose(cut[0], own, atol=1e-6)


def test_boxes_follow_a_clip_or_are_warned_of():
    boxes = [np.float32([[0, 0, 10, 20]] * (row % 3)).reshape(-1, 4) for row in range(4)]
    source, steps = SOURCE.with_columns({"boxes": boxes}), [DECODE, T.RandomHorizontalFlip(1)]
    batch, _ = first(T.Compose(steps, boxes="boxes"), source)
    assert [own.tolist() for own in batch["boxes"]] == [
        [[70, 0, 80, 20]] * (n % 3) for n in batch["index"]
    ]
    with pytest.warns(UserWarning, match="but not 'boxes'"):
        first(steps, source)


def test_stored_clips_and_other_keys_work():
    clips = np.stack([whole[:4] for whole in WHOLE])
    recipe = T.Compose(T.RandomHorizontalFlip(1), key="clip")
    batch, _ = first(recipe, towerfeed.from_arrays({"clip": clips}))
    np.testing.assert_array_equal(batch["clip"], clips[batch["index"], :, :, ::-1])
    renamed, right = SOURCE.select({"mp4": "video"}), first([DECODE, *CROP])[0]["video"]
    for recipe in [T.DecodeVideo(3, 3, "mp4"), *CROP], T.Compose([DECODE, *CROP], key="mp4"):
        np.testing.assert_array_equal(first(recipe, renamed)[0]["mp4"], right)


@given(
    lanes=st.sampled_from([None, 2]),
    evaluate=st.booleans(),
    repeats=st.sampled_from([1, 2]),
    mix=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*lane", "ignore:.*mask 0")
def test_ranks_and_resuming_keep_the_stream(lanes, evaluate, repeats, mix, short_calls):
    files = [*FILES, b"", FILES[0][:900], *FILES[:3]]
    source = towerfeed.from_arrays({"video": files, "label": np.arange(9)})
    recipe = [T.DecodeVideo(2, 2), T.RandomResizedCrop(6), *[T.MixUp(1, 9)] * mix]
    options = {"lanes": lanes, "evaluate": evaluate, "repeats": 1 if evaluate else repeats}
    feed = Feed(source, 4, seed=2, recipe=recipe, on_error="mask", **options)
    whole = rows_of(feed, 3)
    assert whole["mask"] == [float(row not in (-1, 4, 5)) for row in whole["index"]]
    assert rows_of(feed.numpy(shard=(3, 4)), 3) == {n: v[3::4] for n, v in whole.items()}
    restored = pickle.loads(pickle.dumps(feed)).restore(feed.state(2))
    assert rows_of(restored, 1) == {name: values[8:] for name, values in whole.items()}


def test_every_view_gives_the_same_clips():
    import jax

    feed = Feed(SOURCE, 4, seed=1, recipe=[DECODE, *CROP])
    right, one = next(feed.numpy())["video"], jax.sharding.SingleDeviceSharding(jax.devices()[0])
    views = feed.torch(long=True), feed.jax(one), feed.dataset()
    for clips in *(next(iter(view))["video"] for view in views), next(iter(feed.keras("video")))[0]:
        assert np.array_equal(clips, right) and np.asarray(clips).dtype == np.uint8


def test_the_recorded_stream():
    assert first([DECODE, *CROP], seed=5)[1][:2] == [
        {"crop": [1, 2, 39, 31], "flip": True, "start": 0},
        {"crop": [13, 8, 25, 22], "flip": False, "start": 0},
    ]


def test_a_bad_file_is_named_and_image_steps_ask_for_decoding(tmp_path):
    (tmp_path / "a.mp4").write_bytes(FILES[0][:900])
    with pytest.raises(DataError, match=r"a\.mp4 \(row 0\) is not usable video: it is cut short"):
        first([DECODE, *CROP], towerfeed.from_videos(tmp_path))
    with pytest.raises(ValueError, match="Put DecodeVideo before"):
        first(CROP, towerfeed.from_videos(tmp_path))
    with pytest.raises(ValueError, match="takes no clips"):
        first([DECODE, T.ResizeToBucket([(8, 8), (8, 16)])], group_by="video")


def test_show_draws_clips_and_spectrograms():
    feed = Feed(SOURCE, 4, evaluate=True, recipe=[DECODE, T.Normalize(0.4, 0.2, layout="CHW")])
    drawn = feed.show().axes[0].images[0].get_array()
    np.testing.assert_allclose(drawn, np.hstack(WHOLE[0][11:18:3]) / 255, atol=0.01)
    tones = [np.sin(np.arange(count, dtype="f4") * 0.3) for count in (4000, 2000)]
    feed = Feed(
        towerfeed.from_arrays({"audio": tones}),
        2,
        evaluate=True,
        recipe=T.LogMel(8000, 256, 80, 32),
    )
    long, short = (np.asarray(axes.images[0].get_array()) for axes in feed.show().axes)
    assert (
        long[:, 128, 1].argmax() > len(long) * 0.7
        and not short[:, 270:].any()
        and short[:, 240].any()
    )
    feed.show().savefig(io.BytesIO())
