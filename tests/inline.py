"""`compare` without its second process, which takes seconds to start."""

import pickle

import cloudpickle

from stoutflow.compare.schedule import Worker


class InlineWorker(Worker):
    def run(self, seconds, work, *args):
        return work(self._shared, *pickle.loads(cloudpickle.dumps(args)))
