namespace: shop
resources: [namespace.yaml, inventory.yaml, inventory-canary.yaml, report.yaml]
# The agents are two scripts, so that the example needs no image of its own.
configMapGenerator:
  - name: scripts
    files: [inventory.py, report.py]
    options: {disableNameSuffixHash: true}
