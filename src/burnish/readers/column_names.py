"""The usual names of columns."""

# In order of preference, and spelt as `plain` leaves them.
IMAGES = ("image", "images", "img", "imagepath", "imagefile", "imagefilename", "imagename", "imgpath", "imgname")
MAYBE_IMAGES = ("filename", "filepath", "file", "path", "photo", "picture", "imageid", "id", "name")
CAPTIONS = ("caption", "captions", "text", "txt", "description", "sentence", "sentences", "comment", "alttext")
LABELS = ("label", "class", "classname", "category", "labelname", "cls", "target", "labels")
QUESTIONS = (("question", "answer"), ("question", "answers"), ("query", "answer"), ("prompt", "response"))
PAIRS = (
    *(("input", "target"), ("source", "target"), ("input", "output"), ("inputs", "targets"), ("src", "tgt")),
    *(("inputtext", "targettext"), ("sourcetext", "targettext"), *QUESTIONS, ("prompt", "completion")),
    *(("text", "summary"), ("document", "summary"), ("article", "summary"), ("dialogue", "summary")),
    *(("article", "highlights"), ("instruction", "output"), ("instruction", "response"), ("text", "label")),
)
# Other columns keep their names, but for those that burnish looks up itself.
EXTRAS = {"dbid": "db_id", "inputids": "input_ids"}
USUAL = {*IMAGES, *MAYBE_IMAGES, *CAPTIONS, *LABELS, *EXTRAS, *(name for pair in PAIRS for name in pair)}

MORE_QUESTIONS = (
    *(("instruction", "output"), ("instruction", "response"), ("instruction", "answer"), ("query", "response")),
    *(("prompt", "completion"), ("prompt", "answer"), ("question", "response"), ("problem", "solution")),
)
MORE_LABELS = (
    *("tags", "tag", "classes", "categories", "classid", "labelid", "categoryid", "classlabel", "targets", "choice"),
    *("findinglabels", "attributeids", "finelabel", "diagnosis", "dx", "species", "breed", "genres", "genre", "y"),
)
INPUTS = (
    *(one for one, _ in PAIRS),
    *("body", "content", "context", "original", "problem", "code", "transcript", "complex", "incorrect", "sentence"),
)
TARGETS = (
    *(other for _, other in PAIRS),
    *("abstract", "headline", "title", "translation", "reference", "references", "solution", "simple", "correction"),
    *("corrected", "ref", "reply", "tldr", "paraphrase"),
)
# The words of columns that describe an image or a row without being its class.
ABOUT = {
    *("patient", "slide", "subject", "study", "group", "video", "scanner", "camera", "stain", "site", "source", "twin"),
    *("width", "height", "size", "fold", "kfold", "split", "set", "subset", "train", "valid", "val", "test", "usage"),
    *("license", "licence", "author", "photographer", "user", "annotator", "date", "time", "year", "url", "index"),
    *("partition", "difficult", "truncated", "occluded", "iscrowd", "status", "format", "age", "sex", "gender"),
    *("batch", "frame"),
}
# The words of columns that are likely to be a class.
LIKE_LABELS = {"label", "labels", "class", "category", "grade", "level", "severity", "diagnosis", "score", "rating"}
BOXES = {"xmin", "x1", "bbox", "box", "boxes", "bboxx1", "left", "x", "xcenter", "rectanglelabels", "encodedpixels"}
# What an answer depends on, beside its question.
BEARS_ON_ANSWER = (
    *("system", "systemprompt", "instruction", "history", "context", "passage", "story", "paragraph", "choices"),
    *("options", "tools"),
)
