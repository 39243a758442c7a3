import pytest

from tests.rules.cases import (
    CASES,
    RED,
    build_road_with_light,
    build_scene,
    evaluate_rules,
    simulate_car,
    simulate_swerve,
)


@pytest.mark.parametrize(
    ("category", "scene", "violating_step_count"),
    [
        # At 1 m per step, the front is 4.5 m to 0.5 m before the line at 5 steps.
        ("red_light", build_scene(build_road_with_light((0, RED)), simulate_car(before=30.5)), 5),
        ("red_light", build_scene(build_road_with_light((0, RED)), simulate_car(before=4.5, speeds=0.4)), 0),
        ("stop_sign", CASES["rolls through a stop sign"][1], 1),
        ("right_of_way", CASES["takes too small a gap"][1], 1),
        ("speed_limit", CASES["speeds"][1], 80),
        ("speed_limit", CASES["stays within the tolerance"][1], 0),
        ("lane_invasion", CASES["leaves the road"][1], 0),
        # The centre is over 2.25 m to the right of the lane's middle from 2.125 s to 5.875 s.
        ("lane_invasion", build_scene(CASES["speeds"][1].map, simulate_swerve(-4)), 37),
    ],
)
def test_step_compliance_matches_closed_form(category, scene, violating_step_count):
    scores = evaluate_rules(scene, ["step_compliance"]).scalars()
    assert scores[f"step_compliance/{category}"] == pytest.approx(100 * (1 - violating_step_count / 80))
    assert scores["step_compliance"] == pytest.approx(100 * (1 - violating_step_count / 80 / 5))
