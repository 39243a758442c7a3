"""The frozen networks and estimators behind the video metrics."""
