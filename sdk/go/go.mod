module a2a-sidecar/sdk/go

go 1.22
