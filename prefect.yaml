# Nightgate's deployments, for a Prefect server that you already run. In the project's folder:
#
#   prefect worker start --pool nightgate --type process    # makes the pool, and stays running
#   prefect deploy --all
#
# NIGHTGATE_PROJECT names a project file that lies elsewhere. The worker must see the project at
# the same path, and have its environment variables.
name: nightgate
prefect-version: 3.4.7

build:
  - nightgate.flows.orchestration.deploying.describe_project:
      id: project

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ project.folder }}"

definitions:
  # No concurrency limit: one stays taken after a crash. Nightgate locks each dataset itself.
  shared: &shared
    work_pool: {name: nightgate}
    parameters: {project: "{{ project.file }}"}

deployments:
  - name: nightly
    entrypoint: nightgate.flows.deployments:nightly
    <<: *shared
    # A cron schedule for each `due` in the project file, in its time zone.
    schedules: "{{ project.schedules }}"

  - name: rerun
    entrypoint: nightgate.flows.deployments:rerun
    <<: *shared
    schedules: []

  - name: release
    entrypoint: nightgate.flows.deployments:release
    <<: *shared
    schedules: []

  - name: retract
    entrypoint: nightgate.flows.deployments:retract
    <<: *shared
    schedules: []
