"""The category of each scenario, as assigned by Physics-IQ (Google LLC, CC BY 4.0)."""

_SCENARIOS_BY_CATEGORY = {
    "Solid Mechanics": """
        ball-and-block-fall ball-behind-rotating-paper ball-hits-duck ball-hits-nothing ball-in-basket ball-in-sand
        ball-ramp ball-rolls-off ball-rolls-on-glass ball-train balls-collide block-domino cut-orange cut-paper
        dominos-with-space double-cradle duck-and-dominos duck-falls-in-box duck-static magnet-transparent-peakaboo
        marble-run-x marble-run-y mug-breaks roll-behind-box roll-front-box roll-in-box silk-cover single-cradle
        smiley-ball-rotates solid-ball-peakaboo stable-blocks teapot-rotates two-balls-pass unstable-block-stack
        weight-on-ceramic weight-on-paper weight-on-pillow weight-protects-duck
    """,
    "Fluid Dynamics": """
        blow-balloon domino-in-juice fill-glass-red-drink glass-stays-same juice-in-water liquid-on-duck
        liquid-overfill match napkin-soak paint-on-glass paper-fall-water paper-in-water potato-in-water siphon
        water-in-juice
    """,
    "Optics": """
        light-on-block light-on-mug light-on-mug-block light-on-statue mirror-ball-fall mirror-ball-rotate
        mirror-teapot-rotate rolling-reflection
    """,
    "Thermodynamics": "lit-candle match-blows-balloon paper-smoke",
    "Magnetism": "magnet-domino magnet-wrench",
}
CATEGORY_BY_SCENARIO = {name: category for category, names in _SCENARIOS_BY_CATEGORY.items() for name in names.split()}
