# Warms a sweep into a shared volume, on CPU pods that come and go with the queue:
#
#   kubectl apply -f rayjob.yaml
#
# It needs KubeRay 1.4 or later, and a claim named tilelang-cache. Serving pods mount the same volume and
# set the same TILELANG_CACHE_DIR.
#
# The image holds your kernels in /app, the TileLang and nvcc that serving uses, g++, and:
#   - tlpool and ray[default], without which KubeRay can neither submit the job nor probe the pods;
#   - bash, which KubeRay starts Ray with, and wget, which it probes with unless it is a recent release.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tlpool-warm
spec:
  entrypoint: tlpool warm /app/sweep.toml --gpu H100 --wait 900 --workers 128
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # v1 ignores the labels in tlpool's demand
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head only schedules and gathers
      template:
        spec:
          securityContext:
            fsGroup: 100 # lets a user other than root write to the volume; serving pods need this group too
            fsGroupChangePolicy: OnRootMismatch # or each start would visit every file of the cache
          containers:
            - name: ray-head
              image: your-image:latest
              env:
                - name: TILELANG_CACHE_DIR
                  value: /cache
              resources:
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts:
                - name: cache
                  mountPath: /cache
          volumes:
            - name: cache
              persistentVolumeClaim:
                claimName: tilelang-cache
    workerGroupSpecs:
      - groupName: builders
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: your-image:latest
                resources:
                  limits: { cpu: "16", memory: 32Gi }
