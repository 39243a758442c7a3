import wmeval_sdk as wm


def test_demo_trains_heads_and_writes_report(tmp_path, wmeval):
    printed = wmeval("demo", "--out", tmp_path).out
    assert "synthetic" in printed and "wmeval run vspw-seg --data" in printed
    segmentation, depth = (wm.load(tmp_path / name / "copy-last") for name in ("demo-seg", "demo-depth"))
    assert segmentation["present/miou"].low > 80
    assert segmentation["present/miou"].low > segmentation["short/miou"].value > segmentation["mid/miou"].high
    assert depth["present/rmse"].value < depth["mid/rmse"].low
    assert "IoU by class" in (tmp_path / "report.html").read_text()
