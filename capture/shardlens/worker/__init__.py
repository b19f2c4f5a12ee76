"""The worker's processes: a keeper, a supervisor that imports torch once, and a child for each run.

keeper        ends all below it and removes the scratch folder, whatever else dies
  supervisor  speaks with the server; forks, watches and limits the runs
    child     runs one job, in a process group of its own, under the guard
"""
