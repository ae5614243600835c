from .boxes import Boxes as Boxes
from .formats import FORMATS as FORMATS
from .ground_truth import GroundTruth as GroundTruth
from .quirks import LabelQuirk as LabelQuirk
from .reading import read_boxes as read_boxes
from .reading import read_ground_truth as read_ground_truth
from .summary import Summary as Summary
from .summary import summarise as summarise
