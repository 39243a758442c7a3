"""Print a paper's table: python paper_table.py DATA, where DATA contains camvid-mini, kitti and davis-mini."""

import sys

import wmeval_sdk as wm

root, lists = sys.argv[1], {"dataset.test_list": "mini_test.txt", "dataset.train_list": "mini_train.txt"}
quick = {"task.encoder": wm.extractor("dinov2", size="small"), "task.short_side": 112}  # omit for a real table
recipes = {
    "CamVid": wm.recipe("vspw-seg", data=f"{root}/camvid-mini", limit=8, options=quick | {"task.training.steps": 50}),
    "KITTI": wm.recipe("kitti-depth", data=f"{root}/kitti", options=quick | lists),
    "DAVIS": wm.recipe("feature-forecast", data=f"{root}/davis-mini/JPEGImages", limit=8, options=quick),
}
models = {"Extrapolate": "extrapolate", "Copy-Last": "copy-last"}
print(wm.evaluate_suite(recipes, models, baseline="Copy-Last", output_directory="runs/table").to_latex())
