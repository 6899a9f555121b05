apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    a2a-sidecar/inject: "true"
    pod-security.kubernetes.io/enforce: restricted
