name: muon
lr: 2e-2
