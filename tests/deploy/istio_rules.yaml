# What the `x-kubernetes-validations` of Istio's CRDs require of the fields that the chart may set.
# No package that the tests can install carries the CRDs whole, so the rules are restated here.
# A path has dots between its steps, and `*` stands for every item of a list.
VirtualService:
  spec.http.*.timeout: &duration duration(self) >= duration('1ms')
  spec.http.*.retries.perTryTimeout: *duration
DestinationRule:
  spec.trafficPolicy.connectionPool.http.idleTimeout: *duration
  spec.trafficPolicy.connectionPool.tcp.connectTimeout: *duration
  spec.trafficPolicy.connectionPool.tcp.tcpKeepalive.time: *duration
  spec.trafficPolicy.connectionPool.tcp.tcpKeepalive.interval: *duration
PeerAuthentication:
  spec: "!has(self.portLevelMtls) || (has(self.selector) && size(self.selector.matchLabels) > 0)"
  spec.portLevelMtls: self.all(port, int(port) >= 1 && int(port) <= 65535)
  spec.selector.matchLabels: self.all(label, label != '' && !(label + self[label]).contains('*'))
