apiVersion: v2
name: draftwire
description: Speculative decoding as two gRPC services
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # for preStop's sleep action
