from mmtlab.api.outputs import load_optuna_study as load_optuna_study
from mmtlab.api.outputs import load_results as load_results
from mmtlab.api.probe_files import ProbeFiles as ProbeFiles
from mmtlab.api.probing import run_probes as run_probes
from mmtlab.api.scoring import ComparisonResults as ComparisonResults
from mmtlab.api.scoring import compare_systems as compare_systems
from mmtlab.api.scoring import score_translations as score_translations
from mmtlab.api.studies import describe_study as describe_study
from mmtlab.api.studies import load_settings as load_settings
from mmtlab.api.studies import load_sheffield_settings as load_sheffield_settings
from mmtlab.api.studies import run_sheffield_study as run_sheffield_study
from mmtlab.api.studies import run_study as run_study
from mmtlab.cli import run_script as run_script
from mmtlab.cli.display import display_progress as display_progress
from mmtlab.cli.summary import print_sheffield_summary as print_sheffield_summary
from mmtlab.cli.summary import print_summary as print_summary
from mmtlab.decoding.bundle import Bundle as Bundle
from mmtlab.evaluation.metrics import Score as Score
from mmtlab.outputs.results import StudyResults as StudyResults
from mmtlab.probes.suite import ProbeResults as ProbeResults
from mmtlab.studies.config.settings import StudySettings as StudySettings
from mmtlab.systems.protocols import Image as Image
from mmtlab.systems.protocols import ScoringSystem as ScoringSystem
from mmtlab.systems.protocols import TranslationSystem as TranslationSystem
from mmtlab.utils.errors import InputError as InputError
from mmtlab.utils.errors import StudyError as StudyError

__version__: str
