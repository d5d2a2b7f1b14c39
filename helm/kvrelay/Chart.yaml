apiVersion: v2
name: kvrelay
description: A language-model server that splits prefill from decode
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep.
kubeVersion: ">=1.30.0-0"
