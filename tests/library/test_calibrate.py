"""Fitting and judging the cost model. None of it needs a GPU."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cutegemm.bench import calibrate
from cutegemm.bench.calibrate import TRAINING, judge, main
from cutegemm.bench.calibration.fitting import Samples
from cutegemm.bench.calibration.measurements import VERSION, Measurements
from cutegemm.bench.calibration.training import training_cases
from cutegemm.bench.calls import plan_for
from cutegemm.bench.case import Case
from cutegemm.bench.suites import SUITES
from cutegemm.kernels.gemm.planner.cost import FITTED, Constants, predict
from cutegemm.kernels.gemm.planner.ranking import rank
from cutegemm.runtime.device import H100_SXM

DATA = Path(__file__).parents[2] / "docs" / "data"
CASE = Case(300, 2000, 1000)


def favourites(case, count, device=H100_SXM):
    """The planner's best choices, with the seconds that it predicts."""
    return {x.choice: x.seconds for x in list(rank(plan_for(case, device).problem, device))[:count]}


def stored(tmp_path, races):
    path = tmp_path / "races.json"
    path.write_text(Measurements(H100_SXM, races).to_json())
    return str(path)


def predicted_seconds(races, constants):
    shapes, counts, *_ = Samples.of(Measurements(H100_SXM, races))
    return predict(shapes, counts, H100_SXM, constants).cycles / H100_SXM.clock_hz


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def constants_file(tmp_path, monkeypatch):
    """No test may replace the package's own."""
    monkeypatch.setattr(calibrate, "CONSTANTS_FILE", tmp_path / "constants.json")
    monkeypatch.setattr(calibrate, "NETWORK_FILE", tmp_path / "network.json")
    return calibrate.CONSTANTS_FILE


@pytest.fixture(scope="module")
def races():
    uncorrected = replace(H100_SXM, name="NVIDIA H100 of another kind")
    return {case: favourites(case, 6, uncorrected) for case in training_cases(*TRAINING)[::20]}


def test_the_model_chooses_well_on_stored_shapes_that_it_was_not_fitted_to():
    fitted, unseen = (
        Measurements.read(DATA / x) for x in ("calibration-h100.json.xz", "held-out-h100.json")
    )
    assert not fitted.races.keys() & unseen.races.keys()
    ratios = judge(unseen)
    assert statistics.geometric_mean(ratios) < 1.03 and max(ratios) < 1.1


def test_released_measurements_open_whole():
    path = DATA / "held-out-h100.json"
    assert Measurements.read(path).to_json() == path.read_text()


def test_no_benchmark_has_a_shape_that_the_model_is_fitted_to():
    fitted = [
        *training_cases(*TRAINING),
        *Measurements.read(DATA / "calibration-h100.json.xz").races,
    ]
    benchmarked = {(case.m, case.n, case.k) for suite in SUITES.values() for case in suite}
    assert not [case for case in fitted if (case.m, case.n, case.k) in benchmarked]


def test_the_fit_and_the_planner_predict_the_same_times(races):
    planned = [seconds for race in races.values() for seconds in race.values()]
    assert predicted_seconds(races, FITTED) == pytest.approx(planned, rel=1e-9)


def test_fit_learns_a_slower_gpu(tmp_path, races, constants_file):
    slower = FITTED._replace(wgmma=1.3 * FITTED.wgmma, launch=FITTED.launch + 2000)
    truth = predicted_seconds(races, slower)
    times = iter(truth)
    timed = {case: {choice: next(times) for choice in race} for case, race in races.items()}
    main(["fit", stored(tmp_path, timed)])

    def mean_error(constants):
        return np.abs(predicted_seconds(races, constants) / truth - 1).mean()

    assert mean_error(FITTED) > 0.1
    assert mean_error(Constants(**json.loads(constants_file.read_text()))) < 0.02


def test_judge_compares_the_choice_with_the_fastest(tmp_path, capsys):
    first, second = favourites(CASE, 2)
    main(["judge", stored(tmp_path, {CASE: {first: 12e-6, second: 10e-6}})])
    assert capsys.readouterr().out == (
        "1 cases: the choice is 20.0% slower than the best candidate on average, "
        "and 20.0% at worst; 1 are over 10%\n"
    )


def test_judge_says_when_the_choice_was_not_timed(tmp_path, capsys):
    _, second, third = favourites(CASE, 3)
    main(["judge", stored(tmp_path, {CASE: {second: 21e-6, third: 20e-6}})])
    report = capsys.readouterr().out
    assert "5.0% at worst" in report
    assert "In 1 of the file's 1 cases the planner's choice was not timed" in report


def test_judge_refuses_races_of_other_kernels_alone(tmp_path, capsys):
    (first,) = favourites(CASE, 1)
    other = first._replace(config=replace(first.config, stages=2))
    path = stored(tmp_path, {CASE: {other: 1e-5}})
    assert "none of these candidates" in refusal(capsys, "judge", path)


@pytest.mark.parametrize("action", ["fit", "train", "judge"])
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda text: text[:-20], "is not JSON"),
        (lambda text: f"[{text}]", "was not written by"),
        (lambda text: text.replace(f'"version":{VERSION}', '"version":99'), "format version 99"),
        (lambda text: text.replace('"device"', '"gpu"'), "damaged: KeyError('device')"),
        (lambda text: text.replace('"stages"', '"rings"'), "'rings'"),
        (lambda text: text.replace("[[0,", "[[7,"), "damaged: IndexError"),
        (lambda text: text.replace("[[[300,", "[[[0,"), "at least 1"),
        (lambda text: text.replace("12.5]", "0]"), "positive"),
        (lambda text: text.replace("12.5]", "NaN]"), "positive"),
        (lambda text: json.dumps(json.loads(text) | {"races": []}), "no case"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(
    tmp_path, capsys, constants_file, action, damage, fault
):
    path = Path(stored(tmp_path, {CASE: dict.fromkeys(favourites(CASE, 1), 12.5e-6)}))
    path.write_text(damage(path.read_text()))
    message = refusal(capsys, action, str(path))
    assert str(path) in message and fault in message
    assert not constants_file.exists()


def test_measure_refuses_at_once_what_it_could_not_store(tmp_path, capsys):
    taken, link = tmp_path / "taken.json", tmp_path / "link.json"
    taken.write_text("mine")
    link.symlink_to(tmp_path / "nowhere")
    assert f"{taken} exists" in refusal(capsys, "measure", str(taken))
    assert f"{link} exists" in refusal(capsys, "measure", str(link))
    assert "not writable" in refusal(capsys, "measure", str(taken / "below.json"))
    assert taken.read_text() == "mine"
