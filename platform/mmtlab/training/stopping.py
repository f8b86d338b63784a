"""Early stopping and median pruning."""

from collections.abc import Sequence
from statistics import median

from mmtlab.training.progress import Progress, RunState
from mmtlab.training.settings import TrainingSettings

_MIN_PEER_RUNS = 2
_PRUNING_GRACE_FRACTION = 1 / 3  # the share of its epochs in which a trial cannot be pruned
_MIN_SIGNIFICANT_BLEU = 1.0  # below this, differences are noise, and `patience` does not apply


def compute_next_state(
    progress: Progress, settings: TrainingSettings, peers: Sequence[Progress]
) -> RunState:
    """Finish at `settings.epochs` or `settings.patience`, or prune below the median of `peers`."""
    epoch_count, best_bleu = len(progress.epochs), progress.get_best_bleu()
    is_significant = best_bleu >= _MIN_SIGNIFICANT_BLEU or settings.stop_on == "loss"
    has_plateaued = is_significant and progress.epochs_since_best >= settings.patience
    if epoch_count >= settings.epochs or has_plateaued:
        return RunState.FINISHED
    peer_bleus = [
        peer.get_best_bleu(epoch_count)
        for peer in peers
        if len(peer.epochs) >= epoch_count or peer.state is RunState.FINISHED
    ]
    is_prunable = (
        epoch_count >= _PRUNING_GRACE_FRACTION * settings.epochs
        and len(peer_bleus) >= _MIN_PEER_RUNS
    )
    return RunState.PRUNED if is_prunable and best_bleu < median(peer_bleus) else RunState.RUNNING
