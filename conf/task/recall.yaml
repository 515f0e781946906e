name: recall
