"""The two kinds of model that a run trains: one of ours, or a pretrained one."""
