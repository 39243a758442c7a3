import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.commonroad import read_commonroad
from wmeval_sdk.scenes import Kind, LightState


def format_points(*pairs):
    return "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in pairs)


def format_lanelet(name, start, children=""):
    left, right = format_points((start, 2), (start + 50, 2)), format_points((start, -2), (start + 50, -2))
    return (
        f'<lanelet id="{name}"><leftBound>{left}<lineMarking>solid</lineMarking></leftBound>'
        f"<rightBound>{right}</rightBound>{children}</lanelet>"
    )


def format_state(tag, step, x, speed="<velocity><exact>10</exact></velocity>"):
    pose = f"<position>{format_points((x, 0))}</position><orientation><exact>0</exact></orientation>"
    return f"<{tag}>{pose}<time><exact>{step}</exact></time>{speed}</{tag}>"


BOX = "<shape><rectangle><length>4</length><width>2</width></rectangle></shape>"
TRAJECTORY = (
    format_state("initialState", 0, 46)
    + f"<trajectory>{format_state('state', 1, 51)}{format_state('state', 2, 56, '')}</trajectory>"
)
SCENARIO_2020A = f"""<?xml version="1.0" encoding="UTF-8"?>
<commonRoad commonRoadVersion="2020a" timeStepSize="0.5">
{format_lanelet(1, 0, '<successor ref="2"/><trafficSignRef ref="7"/><trafficLightRef ref="8"/>')}
{format_lanelet(2, 50)}
{format_lanelet(3, 200, "<laneletType>sidewalk</laneletType>")}
<trafficSign id="7">
<trafficSignElement><trafficSignID>206</trafficSignID></trafficSignElement>
<trafficSignElement><trafficSignID>274</trafficSignID><additionalValue>8.5</additionalValue></trafficSignElement>
</trafficSign>
<trafficLight id="8"><cycle>
<cycleElement><duration>4</duration><color>green</color></cycleElement>
<cycleElement><duration>6</duration><color>red</color></cycleElement>
<timeOffset>13</timeOffset></cycle><direction>leftStraight</direction></trafficLight>
<intersection id="9"><incoming id="10"><incomingLanelet ref="1"/><successorsStraight ref="2"/></incoming></intersection>
<dynamicObstacle id="20"><type>car</type>{BOX}{TRAJECTORY}</dynamicObstacle>
<staticObstacle id="21"><type>parkedVehicle</type><shape><circle><radius>1.5</radius></circle></shape>
{format_state("initialState", 0, 90)}</staticObstacle>
</commonRoad>"""
SCENARIO_2018B = f"""<commonRoad commonRoadVersion="2018b" timeStepSize="0.5">
{format_lanelet(1, 0, "<speedLimit>27.5</speedLimit>")}
<obstacle id="20"><role>dynamic</role><type>bicycle</type>{BOX}{TRAJECTORY}</obstacle></commonRoad>"""


@pytest.fixture
def write_scenario(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "road.xml").write_text(text, encoding=encoding)
        return tmp_path / "road.xml"

    return write


def test_schema_2020a_is_read(write_scenario):
    scene = read_commonroad(write_scenario(SCENARIO_2020A))
    road, tracks = scene.map, scene.tracks
    first, light = road.lanes["1"], road.lights["8"]
    assert (first.sign, first.speed_limit, first.left_solid, first.right_solid) == ("stop", 8.5, True, None)
    assert (road.lanes["2"].in_intersection, road.lanes["2"].turn) == (True, "straight")
    assert (list(road.lanes), len(road.forbidden)) == (["1", "2"], 1)
    assert [(line.ends.tolist(), line.lights) for line in road.stop_lines] == [([[50, 2], [50, -2]], ("8",))]
    assert (light.times.tolist(), light.period, light.directions) == ([0, 1.5, 3.5], 5, ("left", "straight"))
    assert light.states.tolist() == [LightState.RED, LightState.GREEN, LightState.RED]
    assert (tracks.kinds.tolist(), tracks.sizes.tolist()) == ([Kind.VEHICLE, Kind.STATIC], [[4, 2], [3, 3]])
    np.testing.assert_array_equal(tracks.states[0], [[46, 0, 0, 10], [51, 0, 0, 10], [56, 0, 0, np.nan]])
    np.testing.assert_array_equal(tracks.states[1], [[90, 0, 0, 0]] * 3)


@pytest.mark.parametrize(
    ("country", "sign_id", "expected"),
    [
        ("DEU", "0", "priority_to_right"),
        ("USA", "0", None),
        ("USA", "102", "priority_to_right"),
        ("DEU", "205", "yield"),
    ],
)
def test_unsigned_junction_has_priority_to_right_by_country_or_sign(write_scenario, country, sign_id, expected):
    text = SCENARIO_2020A.replace('<trafficLightRef ref="8"/>', "").replace(">206<", f">{sign_id}<")
    text = text.replace("timeStepSize", f'benchmarkID="{country}_Town-1_1_T-1" timeStepSize')
    assert read_commonroad(write_scenario(text)).map.lanes["1"].sign == expected


def test_crosswalk_is_read_as_drivable_crosswalk(write_scenario):
    road = read_commonroad(write_scenario(SCENARIO_2020A.replace("sidewalk", "crosswalk"))).map
    assert road.crosswalks[0].tolist() == road.drivable[0].tolist() == [[200, 2], [250, 2], [250, -2], [200, -2]]


def test_schema_2018b_is_read(write_scenario):
    scene = read_commonroad(write_scenario(SCENARIO_2018B))
    assert scene.map.lanes["1"].speed_limit == 27.5
    assert (scene.tracks.kinds.tolist(), scene.tracks.times.tolist()) == ([Kind.CYCLIST], [0, 0.5, 1])


def test_uncertain_state_is_read_as_midpoint(write_scenario):
    text = SCENARIO_2018B.replace("<exact>10</exact>", "<intervalStart>8</intervalStart><intervalEnd>9</intervalEnd>")
    area = "<rectangle><length>1</length><width>1</width><center><x>45</x><y>1</y></center></rectangle>"
    scene = read_commonroad(write_scenario(text.replace(format_points((46, 0)), area)))
    assert scene.tracks.states[0, 0].tolist() == [45, 1, 0, 8.5]


def test_offset_shape_moves_box_centre(write_scenario):
    rear_axle = SCENARIO_2018B.replace("</width>", "</width><originXShift>-1.5</originXShift>")
    assert read_commonroad(write_scenario(rear_axle)).tracks.states[0, 0, 0] == 47.5
    outline = SCENARIO_2018B.replace(
        BOX, f"<shape><polygon>{format_points((0, -1), (5, -1), (5, 1), (0, 1))}</polygon></shape>"
    )
    tracks = read_commonroad(write_scenario(outline)).tracks
    assert (tracks.states[0, 0, :3].tolist(), tracks.sizes.tolist()) == ([48.5, 0, 0], [[5, 2]])


@pytest.mark.parametrize(
    "repeated", [format_state("state", 0, 46), format_state("state", 0, 47), format_state("state", 1, 51)]
)
def test_duplicate_step_is_read_once(write_scenario, repeated):
    expected = read_commonroad(write_scenario(SCENARIO_2020A)).tracks.states
    actual = read_commonroad(
        write_scenario(SCENARIO_2020A.replace("<trajectory>", f"<trajectory>{repeated}"))
    ).tracks.states
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "reference",
    [
        '<trafficSignRef ref="404"/>',
        '<trafficLightRef ref="404"/>',
        '<stopLine><trafficLightRef ref="404"/><trafficSignRef ref="404"/></stopLine>',
    ],
)
def test_dangling_reference_is_counted_and_valid_ones_are_checked(write_scenario, reference):
    path = write_scenario(
        SCENARIO_2020A.replace('<successor ref="2"/>', f'<successor ref="2"/><successor ref="404"/>{reference}')
    )
    result = wm.evaluate(wm.recipe("traffic-rules", data=path), "log-replay")
    assert (result["red_light/violations"].value, result["speed_limit/occasions"].value) == (1, 1)
    assert any("missing from the file" in warning for warning in result.warnings())


def format_point_mass(step, x, velocity_x, velocity_y):
    velocity = f"<velocity><exact>{velocity_x}</exact></velocity><velocityY><exact>{velocity_y}</exact></velocityY>"
    return f"<state><position>{format_points((x, 0))}</position><time><exact>{step}</exact></time>{velocity}</state>"


def test_point_mass_has_direction_and_norm_of_velocity(write_scenario):
    trajectory = format_point_mass(1, 45, -3, 4) + format_point_mass(2, 45, 0, 0)
    path = write_scenario(
        SCENARIO_2018B.replace(
            TRAJECTORY, f"{format_state('initialState', 0, 46)}<trajectory>{trajectory}</trajectory>"
        )
    )
    (episode,) = wm.dataset("scenes", root=path).episodes()
    yaw = np.arctan2(4, -3)
    np.testing.assert_allclose(episode.scene().tracks.states[0, 1:], [[45, 0, yaw, 5], [45, 0, yaw, 0]])


def test_vehicle_with_occupancy_set_is_obstacle_and_not_ego(write_scenario):
    region = "<shape><circle><radius>9</radius><center><x>56</x><y>0</y></center></circle></shape>"
    interval = "<time><intervalStart>1</intervalStart><intervalEnd>8</intervalEnd></time>"
    blocker = (
        f"{format_state('initialState', 0, 56)}<occupancySet><occupancy>{region}{interval}</occupancy></occupancySet>"
    )
    states = "".join(format_state("state", step, 26 + 5 * step) for step in range(1, 9))
    text = SCENARIO_2020A.replace(TRAJECTORY, f"{format_state('initialState', 0, 26)}<trajectory>{states}</trajectory>")
    text = text.replace("<staticObstacle", f'<dynamicObstacle id="22">{BOX}{blocker}</dynamicObstacle><staticObstacle')
    result = wm.evaluate(wm.recipe("nuscenes-planning", data=write_scenario(text), metrics=["exact"]), "log-replay")
    assert result["exact/collision_3s"].value == 100
    assert result.coverage["skipped"] == {"the vehicle has an occupancy set in place of a trajectory": 1}


def test_semi_trailer_is_read_as_two_boxes(write_scenario):
    def format_values(**values):
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())

    truck = format_values(length=6, width=2, distFromRearToRearAxle=1, distFromRearAxleToHitch=0.5)
    trailer = format_values(length=12, width=3, distFromFrontToHitch=1)
    shape = format_values(truckShape=format_values(truckDims=truck, originXShift=-2), trailerDims=trailer)
    scene = read_commonroad(
        write_scenario(SCENARIO_2018B.replace(BOX, format_values(shape=format_values(semiTrailerTruckShape=shape))))
    )
    assert (scene.tracks.states[:, 0, 0].tolist(), scene.tracks.sizes.tolist()) == ([48, 41.5], [[6, 2], [12, 3]])


def test_all_malformed_files_are_reported_together(tmp_path):
    for name, text in {
        "a": SCENARIO_2020A[:700],
        "b": SCENARIO_2020A,
        "c": SCENARIO_2020A.replace("2020a", "2017a"),
    }.items():
        (tmp_path / f"{name}.xml").write_text(text)
    with pytest.raises(wm.UserError, match=r"(?s)2 problems.*a\.xml.*c\.xml"):
        wm.evaluate(wm.recipe("traffic-rules", data=tmp_path, limit=1), "log-replay")


def test_cli_reports_red_light_violation(write_scenario, wmeval):
    text = SCENARIO_2020A.replace("\n", "\r\n").replace("<color>red<", "<color>\n red\n<")
    scores = wmeval.json("run", "traffic-rules", "--data", write_scenario(text, "utf-8-sig"), "--model", "log-replay")[
        "scores"
    ]
    assert scores["red_light/violations"]["value"] == 1


def test_cli_reports_truncated_file_without_traceback(write_scenario, wmeval):
    message = wmeval.error(
        "run", "traffic-rules", "--data", write_scenario(SCENARIO_2020A[:700]), "--model", "log-replay"
    )
    assert "road.xml is truncated" in message
    assert "Traceback" not in message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2020a", "2017a", "version 2017a"),
        ('timeStepSize="0.5"', "", "timeStepSize is missing"),
        ("<x>51</x>", "<x>nan</x>", "obstacle 20: <x> is nan"),
        ("<x>51</x>", "<x>5,1</x>", "'5,1'"),
        ("<width>2</width>", "<width>-2</width>", "obstacle 20: its size"),
        ("<exact>2</exact>", "<exact>1</exact>", "do not increase"),
        ("UTF-8", "Shift_JIS", "in UTF-8"),
        (">solid<", ">Solid<", "line marking 'Solid'"),
        ("<color>red", "<color>blue", "colour 'blue'"),
        ('lanelet id="2"', 'lanelet id="1"', "used twice"),
        (format_points((0, 2)), "", "1 and 2 points"),
    ],
)
def test_malformed_file_is_rejected_with_cause(write_scenario, old, new, cause):
    with pytest.raises(wm.UserError, match=f"road.xml.*{cause}"):
        read_commonroad(write_scenario(SCENARIO_2020A.replace(old, new)))
