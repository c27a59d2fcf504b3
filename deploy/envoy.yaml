# Envoy before both hops: clients to draft services on 50051, and draft services to verifiers on 50052.
# There are no retries. A stream cannot be replayed; the callers resume it from its last token.
static_resources:
  listeners:
    - name: generation
      address: {socket_address: {address: 0.0.0.0, port_value: 50051}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: generation
                stream_idle_timeout: 3600s  # a queued generation is silent on this hop
                route_config:
                  virtual_hosts:
                    - name: drafts
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: drafts
                            timeout: 0s  # the default, 15 s, would end every long reply
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

    - name: verification
      address: {socket_address: {address: 0.0.0.0, port_value: 50052}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: verification
                stream_idle_timeout: 300s  # heartbeats keep a live stream from being idle
                route_config:
                  virtual_hosts:
                    - name: verifiers
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: verifiers
                            timeout: 0s
                            # A conversation's turns go to the verifier that has its prefix.
                            hash_policy: [{header: {header_name: x-draftwire-affinity}}]
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}

  clusters:
    - name: drafts
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 2s
      load_assignment:
        cluster_name: drafts
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: draft, port_value: 50051}}}
      lb_policy: LEAST_REQUEST
      common_lb_config:
        healthy_panic_threshold: {value: 0}  # never send work to a service that is not ready
      ignore_health_on_host_removal: true
      health_checks:
        - grpc_health_check: {service_name: draftwire.v1.GenerationService}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          unhealthy_threshold: 2
          healthy_threshold: 1
      circuit_breakers: &unlimited  # the services have limits of their own, and say when to retry
        thresholds: [{max_requests: 65536, max_pending_requests: 65536}]
      typed_extension_protocol_options: &grpc
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # Envoy answers its callers' pings itself, so it must be the one to notice a frozen peer.
              connection_keepalive: {interval: 10s, timeout: 10s}

    - name: verifiers
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 2s
      load_assignment:
        cluster_name: verifiers
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: verifier, port_value: 50052}}}
      lb_policy: RING_HASH
      common_lb_config:
        healthy_panic_threshold: {value: 0}
        consistent_hashing_lb_config: {hash_balance_factor: 125}
      ignore_health_on_host_removal: true
      health_checks:
        - grpc_health_check: {service_name: draftwire.v1.VerifierService}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          unhealthy_threshold: 2
          healthy_threshold: 1
      circuit_breakers: *unlimited
      typed_extension_protocol_options: *grpc
