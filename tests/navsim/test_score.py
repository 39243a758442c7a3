import attrs
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import savgol_filter

import wmeval_sdk as wm
from tests.navsim import reference_implementation
from wmeval_plugins.driving.motion import from_frame
from wmeval_plugins.driving.navsim import score
from wmeval_plugins.driving.navsim.comfort import build_savitzky_golay_matrix
from wmeval_plugins.driving.navsim.grid import Grid
from wmeval_plugins.driving.navsim.scene import NavsimScene
from wmeval_plugins.driving.navsim.scene_batch import SceneBatch
from wmeval_plugins.driving.navsim.score import DAC, DDC, EC, EP, LK, NC, TLC, TTC, score_paths, score_plans, simulate
from wmeval_plugins.driving.navsim.simulator import interpolate_plans
from wmeval_plugins.driving.navsim.synthetic import made_up_plans, made_up_scene
from wmeval_sdk.scenes import Kind, Tracks

TIMES = np.arange(1, 9) * 0.5


def make_straight_plan(speed, left=0.0):
    return np.column_stack([speed * TIMES, np.full(8, left), np.zeros(8)])


def make_scene(*agents, version=2, speed=10.0, **changes):
    """Two lanes along x. Each agent is (kind, x, y, speed along x), 4 m by 2 m."""
    times = np.arange(51) / 10
    states = [np.column_stack([x + v * times, np.full((51, 3), [y, 0, v])]) for _, x, y, v in agents]
    past_times, past = np.array([-1.5, -1, -0.5, 0]), np.zeros((4, 11))
    past[:, 0], past[:, 3] = speed * past_times, speed
    lanes = [shapely.box(-50, -2, 200, 2), shapely.box(-50, 2, 200, 8)]
    tracks = Tracks(
        ids=tuple(map(str, range(len(agents)))),
        kinds=np.array([agent[0] for agent in agents], int),
        sizes=np.full((len(agents), 2), [4.0, 2.0]),
        times=times,
        states=np.reshape(states, (-1, 51, 4)),
    )
    scene = NavsimScene(
        id="road",
        version=version,
        start=past[-1],
        reference=np.array([[0, 0, 0], [4 * speed, 0, 0]]),
        agents=tracks,
        drivable=[shapely.box(-50, -2, 200, 8)],
        lanes=lanes,
        route=lanes[:1],
        human=make_straight_plan(speed),
        past=past,
        centerline=np.array([[-50.0, 0], [200, 0]]),
        past_times=past_times,
    )
    return attrs.evolve(scene, **changes)


def score_plan(scene, plan, **options):
    return {name: values.item() for name, values in score_plans(scene, plan[None], **options).items()}


def make_noisy_scene(seed, version):
    """Return a synthetic scene with gaps in tracks, timestamp jitter and a perturbed start state."""
    scene, random = made_up_scene(seed, version=version), np.random.default_rng(seed)
    states = scene.agents.states.copy()
    states[0, :12], states[1, 20:] = np.nan, np.nan
    start = scene.start + np.r_[0, 0, 0, random.normal(0, 0.3, 4), 0, 0, 0, 0]
    scene = attrs.evolve(scene, start=start, agents=attrs.evolve(scene.agents, states=states))
    if version == 1:
        return scene
    red = [(scene.lanes[12 + seed % 3], np.arange(41) > 25)] * (seed % 2)
    return attrs.evolve(scene, past_times=scene.past_times * (1 + seed % 2 / 1000), red_lanes=red)


def make_extreme_plans(scene, count, seed):
    """Return random plans, of which the first three are stationary, reversing and spinning."""
    plans, random = made_up_plans(scene, count, seed), np.random.default_rng(seed)
    plans[0] = 0
    plans[1] *= -0.4
    plans[2] += random.normal(0, [1, 1, 3], (8, 3))
    return plans


@pytest.mark.parametrize("version", [1, 2])
def test_score_plans_matches_reference_scorer(version):
    values_by_name = {}
    for seed in range(6):
        scene, human_filter = make_noisy_scene(seed, version), seed % 3 == 0
        plans, scorer = make_extreme_plans(scene, 20, seed), reference_implementation.ReferenceScorer(scene)
        scores, expected = (
            score_plans(scene, plans, human_filter=human_filter),
            [scorer(p, human_filter) for p in plans],
        )
        for name in expected[0]:
            np.testing.assert_allclose(
                scores[name], [float(values[name]) for values in expected], atol=1e-7, err_msg=name
            )
            values_by_name.setdefault(name, set()).update(scores[name].tolist())
    assert all({0, 1} <= values for values in values_by_name.values())
    assert 0.5 in values_by_name[NC] & values_by_name[DDC]


@given(st.integers(0, 1000), st.sampled_from([0, 0.1, 0.3, 1]))
def test_simulate_matches_reference_implementation(seed, speed_scale):
    scene = make_noisy_scene(seed, 1)
    scene = attrs.evolve(scene, start=scene.start * np.r_[0, 0, 1, speed_scale, np.ones(7)])
    plans = make_extreme_plans(scene, 4, seed) * speed_scale
    expected = np.array(
        [reference_implementation.simulate(scene.start, np.vstack([np.zeros(3), plan])) for plan in plans]
    )
    states = from_frame(simulate(scene, plans).numpy(), scene.start)
    np.testing.assert_allclose(reference_implementation.wrap_angle(states[..., 2] - expected[..., 2]), 0, atol=1e-6)
    np.testing.assert_allclose(np.delete(states - expected, 2, -1), 0, atol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_score_is_independent_of_other_plans_and_scenes(version, monkeypatch):
    scenes = [make_noisy_scene(seed, version) for seed in range(4)] + [make_scene(version=version)]
    plans = torch.tensor(np.array([make_extreme_plans(scene, 6, 0) for scene in scenes]))
    monkeypatch.setitem(score._PLAN_CHUNK_SIZES, "cpu", 5)
    batched = score_paths(scenes, interpolate_plans(plans))
    for row, column in np.ndindex(*plans.shape[:2]):
        single = score_plan(scenes[row], plans[row, column])
        assert {name: values[row, column].item() for name, values in batched.items()} == pytest.approx(
            single, nan_ok=True
        )


@pytest.mark.parametrize("version", [1, 2])
def test_constant_speed_on_empty_road_scores_1(version):
    scores = score_plan(make_scene(version=version), make_straight_plan(10))
    assert np.isnan(scores.pop(EC, np.nan))
    assert scores == pytest.approx(dict.fromkeys(scores, 1))


def test_progress_is_relative_to_reference():
    scene = make_scene(speed=5.0, reference=np.array([[0, 0, 0], [30.0, 0, 0]]))
    furthest = simulate(scene, make_straight_plan(7.5)[None])[0, -1, 0].item()
    assert score_plan(scene, make_straight_plan(5))[EP] == pytest.approx(20 / furthest)
    assert score_plan(scene, make_straight_plan(5))["score"] == pytest.approx((5 * 20 / furthest + 9) / 14)


@pytest.mark.parametrize(
    ("agent", "no_collision", "time_to_collision"),
    [
        ((Kind.VEHICLE, 30, 0, 0), 0, 0),
        ((Kind.STATIC, 30, 0, 0), 0.5, 0),
        ((Kind.VEHICLE, -10, 0, 15), 1, 0),  # from behind; but 0.9 s on, it is ahead of where the axle is now
        ((Kind.VEHICLE, 8, 0, 10), 1, 1),
        ((Kind.VEHICLE, 50, 0, 0), 1, 0),  # only v1 looks past the horizon
    ],
)
def test_collision_fault_classification(agent, no_collision, time_to_collision):
    scores = score_plan(make_scene(agent, version=1), make_straight_plan(10))
    assert (scores[NC], scores[TTC]) == (no_collision, time_to_collision)
    assert (
        score_plan(make_scene(agent), make_straight_plan(10), human_filter=False)[TTC] == time_to_collision
        or agent[1] == 50
    )


def test_only_v2_drops_agent_overlapping_at_start():
    parked = (Kind.VEHICLE, 5, 0, 0)
    assert [
        score_plan(make_scene(parked, version=v), make_straight_plan(10), human_filter=False)[NC] for v in (1, 2)
    ] == [0, 1]


def test_human_filter_applies_only_where_human_scores_zero():
    red = [(shapely.box(20, -2, 30, 2), np.ones(41, bool))]
    scene = make_scene((Kind.STATIC, 30, 0, 0), red_lanes=red)
    assert [score_plan(scene, make_straight_plan(10), human_filter=on)[TLC] for on in (False, True)] == [0, 1]
    assert score_plan(scene, make_straight_plan(10))[NC] == 0.5
    assert score_plan(scene, make_straight_plan(10))["score"] == pytest.approx(0.5)
    with pytest.raises(wm.UserError, match="no `human` trajectory"):
        score_plan(attrs.evolve(scene, human=None), make_straight_plan(10))


def test_red_lane_counts_only_when_intersected_while_red():
    def score_lights(lane, steps):
        return score_plan(
            make_scene(red_lanes=[(lane, np.isin(range(41), steps))]), make_straight_plan(10), human_filter=False
        )[TLC]

    assert score_lights(shapely.box(20, 1.1, 30, 5), range(41)) == 0
    assert score_lights(shapely.box(20, 1.2, 30, 5), range(41)) == 1
    assert score_lights(shapely.box(20, -2, 30, 2), range(15)) == 1
    assert score_lights(shapely.box(-50, -50, 99, 50), [3]) == 0
    assert score_lights(shapely.box(21, -0.1, 21.1, 0.1), [20]) == 0


def test_sub_scores_off_route_and_off_road():
    plan = make_straight_plan(10, left=4)
    plan[:3, 1:] = [[0.5, 0.2], [2, 0.3], [3.5, 0.2]]
    scores = score_plan(make_scene(), plan)
    assert (scores[DAC], scores[DDC], scores[LK]) == (1, 0, 0)
    scores = score_plan(make_scene(intersections=[shapely.box(0, -2, 99, 8)]), plan)
    assert (scores[DDC], scores[LK]) == (1, 1)
    assert score_plan(make_scene(), make_straight_plan(10, left=-1.5))[DAC] == 0


def test_extended_comfort_compares_with_previous_plan():
    previous_scene, scene = make_scene(id="earlier"), make_scene(time_us=500_000)
    assert score_plan(scene, make_straight_plan(10), previous=(previous_scene, make_straight_plan(10)))[
        "score"
    ] == pytest.approx(1)
    assert score_plan(scene, make_straight_plan(10), previous=(previous_scene, make_straight_plan(4)))[
        "score"
    ] == pytest.approx(14 / 16)
    with pytest.raises(wm.UserError, match="`previous` must be a scene of the same log"):
        score_plan(previous_scene, make_straight_plan(10), previous=(scene, make_straight_plan(10)))


def test_score_plans_accepts_10_hz_and_empty_input():
    scene = made_up_scene(3)
    plans = torch.tensor(made_up_plans(scene, 5))
    dense = score_plans(scene, interpolate_plans(plans)[:, 1:], step=0.1)
    torch.testing.assert_close(dense, score_plans(scene, plans), equal_nan=True)
    assert score_plans(scene, plans[:0])["score"].shape == (0,)


def test_scores_can_be_loss_targets_and_inputs_are_unchanged():
    scene = made_up_scene(3)
    plans = torch.tensor(made_up_plans(scene, 5), requires_grad=True)
    before, start = plans.detach().clone(), scene.start.copy()
    with torch.autocast("cpu", torch.bfloat16):
        targets = score_plans(scene, plans)["score"]
    logits = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    torch.nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
    torch.testing.assert_close(logits.grad, (0.5 - targets) / 5)
    assert torch.equal(plans, before) and np.array_equal(scene.start, start)


@pytest.mark.parametrize("version", [1, 2])
def test_score_plans_creates_no_tensor_on_default_device(version):
    """Approximates a GPU test: a tensor that ignored the plans' device would be on `meta`, and fail."""
    scene, previous_scene = (attrs.evolve(make_noisy_scene(1, version), time_us=time) for time in (500_000, 0))
    plans = make_extreme_plans(scene, 30, 0)
    expected = score_plans(scene, plans, previous=(previous_scene, plans[3]))
    with torch.device("meta"):
        scores = score_plans(scene, plans, previous=(previous_scene, plans[3]), device="cpu")
    torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize(
    ("plans", "message"),
    [
        (np.zeros((8, 3)), r"shape \(8, 3\)"),
        (np.zeros((1, 8, 2)), "x, y and heading"),
        (np.zeros((1, 6, 3)), "span 3 s"),
        (np.zeros((1, 40, 3)), "span 20 s.*`step`"),
        (np.array([make_straight_plan(1), make_straight_plan(np.nan)]), "plans 1 contain NaN"),
        (make_straight_plan(1)[None] + [664_000, 0, 0], "plans 0 start far"),
    ],
)
def test_invalid_plans_raise(plans, message):
    with pytest.raises(wm.UserError, match=message):
        score_plans(make_scene(), plans)


def test_plan_with_huge_coordinates_scores_zero():
    plan = make_straight_plan(10)
    plan[4:, :2] = 1e7
    assert score_plan(make_scene((Kind.VEHICLE, 30, 4, 0)), plan)["score"] == 0


@pytest.mark.parametrize(
    ("changes", "message"), [({"past": None}, "needs `past`"), ({"start": np.full(11, np.nan)}, "NaN.*`start`")]
)
def test_invalid_scene_raises(changes, message):
    with pytest.raises(wm.UserError, match=message):
        make_scene(**changes)


@given(st.integers(0, 10_000))
def test_find_containing_matches_shapely(seed):
    """On a lattice, so that many points are on an edge or level with a corner."""
    random = np.random.default_rng(seed)
    self_intersecting, with_hole = (
        shapely.Polygon(random.integers(0, 9, (7, 2))),
        shapely.box(1, 1, 7, 7) - shapely.box(3, 2, 5, 4),
    )
    polygons = [self_intersecting, with_hole, shapely.MultiPolygon([shapely.box(0, 0, 2, 2), shapely.box(6, 6, 8, 8)])]
    x, y = np.mgrid[-1:9:0.5, -1:9:0.5].reshape(2, -1)
    outlines = SceneBatch([make_scene(drivable=polygons)], torch.device("cpu")).drivable
    grid = Grid(torch.tensor(x)[None], torch.tensor(y)[None], torch.tensor([0]), 1, random.uniform(0.2, 3))
    expected = np.nonzero(shapely.contains_xy(polygons, x[:, None], y[:, None]))
    np.testing.assert_array_equal(torch.stack(outlines.find_containing(grid)), expected)


@pytest.mark.parametrize(("window", "order", "derivative"), [(8, 2, 0), (41, 2, 1), (15, 2, 1), (5, 3, 2), (5, 2, 2)])
def test_savitzky_golay_matrix_matches_scipy(window, order, derivative):
    expected = savgol_filter(np.eye(41), window, order, deriv=derivative, delta=0.1, axis=0)
    np.testing.assert_allclose(build_savitzky_golay_matrix(41, window, order, derivative), expected, atol=1e-9)


def test_batch_uses_ego_size_of_each_scene():
    red = [(shapely.box(20, 1.05, 30, 5), np.ones(41, bool))]
    scenes = [make_scene((Kind.VEHICLE, 30, 2.05, 0), red_lanes=red, ego_size=(4, width)) for width in (2, 2.2, 4.2)]
    scores = score_paths(
        scenes, interpolate_plans(torch.tensor(make_straight_plan(10))).expand(3, 1, -1, -1), human_filter=False
    )
    assert [scores[name][:, 0].tolist() for name in (NC, TLC, DAC)] == [[1, 0, 0], [1, 0, 0], [1, 1, 0]]
