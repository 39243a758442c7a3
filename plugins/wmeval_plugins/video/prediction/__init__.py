"""Action-conditioned and stochastic prediction of clips that are cut from recorded episodes."""
