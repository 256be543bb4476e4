# A Ray cluster for autotune on Kubernetes. Set the image (see Containerfile), the claims and the number of workers.
#
#   kubectl create secret generic autotune-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f launch/kuberay.yaml
#   kubectl exec -it HEAD_POD -- autotune run /workspace/target.yaml --out /runs/NAME --address auto
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: autotune
  annotations:
    ray.io/overwrite-container-cmd: "true" # KubeRay's shell is no login shell, so CANN is sourced by hand below
spec:
  rayVersion: "2.60.0" # below 2.53, or left out, KubeRay probes with wget, which the image may lack
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # the head runs the driver, and no trial
    template:
      spec:
        shareProcessNamespace: true # gives the pod a first process that reaps the dead
        containers:
          - name: ray
            image: autotune:latest
            command: [/bin/bash, -c, --]
            # The file keeps Ray from looking for a cloud's metadata service.
            args: ['echo {} > ~/ray_bootstrap_config.yaml && eval "$KUBERAY_GEN_RAY_START_CMD"']
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: autotune-token, key: token}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_memory_monitor_refresh_ms, value: "0"}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: workspace, mountPath: /workspace}
              - {name: runs, mountPath: /runs}
        volumes:
          - &workspace
            name: workspace # the training code, its data and the target file: the same path in every pod
            persistentVolumeClaim: {claimName: autotune-workspace}
          - name: runs # study.db needs a block device, not a network file system
            persistentVolumeClaim: {claimName: autotune-runs}
  workerGroupSpecs:
    - groupName: ascend
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        # KubeRay does not turn the pod's limit into Ray's NPU. The two must agree, and a shell reads these quotes.
        resources: '"{\"NPU\": 8}"'
      template:
        spec:
          shareProcessNamespace: true
          containers:
            - name: ray
              image: autotune:latest
              command: [/bin/bash, -c, --]
              args:
                - >-
                  { source /usr/local/Ascend/cann/set_env.sh || source /usr/local/Ascend/ascend-toolkit/set_env.sh; }
                  && eval "$KUBERAY_GEN_RAY_START_CMD"
              env: *env
              resources:
                limits:
                  cpu: "96"
                  memory: 512Gi
                  huawei.com/Ascend910: 8 # huawei.com/npu on the newest products
              volumeMounts:
                - {name: workspace, mountPath: /workspace}
                - {name: runs, mountPath: /runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - *workspace
            - name: runs # each trial's {out}; it goes with the pod, so give it a claim to keep checkpoints
              emptyDir: {}
            - name: shared-memory
              emptyDir: {medium: Memory}
