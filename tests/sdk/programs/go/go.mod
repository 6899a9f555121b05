module scenario

go 1.22

require a2a-sidecar/sdk/go v0.0.0

replace a2a-sidecar/sdk/go => ../../../../sdk/go
