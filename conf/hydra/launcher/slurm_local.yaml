# The same on this machine, to try a sweep before submitting it. All jobs start at once.
defaults:
  - submitit_local
  - resources
