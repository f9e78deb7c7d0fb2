"""Where a sentence has a glossary term, and when a translation has its counterpart."""

import pytest

from tulkur.text.glossary import Glossary
from tulkur.text.morphology import get_morphology
from tulkur.text.term_matching import Term, find_missing_terms

ENTRIES = {
    "project": "Projekt",
    "file": "Datei",
    "policy": "Richtlinie",
    "data provider": "Datenprovider",
    "share": "teilen",
    "API": "Schnittstelle",
    "settings": "Einstellungen",
}


def find_words(text, entries=ENTRIES, languages=("en", "de")):
    return [
        text[term.start : term.end] for term in Glossary(entries.items()).find(text, *languages)
    ]


@pytest.mark.parametrize(
    ("language", "target", "text"),
    [
        ("de", "Fenster", "Das Hauptfenster ist offen"),
        ("de", "Fenster", "in den Fenstern"),
        ("de", "Auftrag", "alle Kundenaufträge"),
        ("de", "Typ", "der Hauptfenstertyp"),
        ("de", "Sicherung", "die Sicherungskopie"),
        ("de", "Datenprovider", "bei den Datenprovidern"),
        ("de", "rotes Auto", "mit den roten Autos"),
        ("de", "anlegen", "Sie wurde angelegt."),
        ("de", "anlegen", "Legen Sie eine Rolle an."),
        ("de", "USB-Kabel", "mit USB-Kabeln"),
        ("fr", "cheval", "les chevaux"),
        ("fr", "image", "l’image"),
        ("ka", "ფანჯარა", "ფანჯარას"),
        ("fo", "vindeyga", "í vindeyganum"),
        ("ko", "파일", "파일을 여세요"),
        ("zh", "文件", "打开文件夹"),
        ("ja", "保存する", "保存します"),
        (None, "Fenster", "Das Hauptfenster"),
    ],
)
def test_a_form_or_compound_is_present(language, target, text):
    assert not find_missing_terms([Term(0, 1, [target])], text, language)


@pytest.mark.parametrize(
    ("language", "target", "text"),
    [
        ("de", "Art", "Der Start ist einzigartig"),
        ("de", "Art", "der Artikel"),
        ("de", "teilen", "ein Teil"),
        ("de", "teilen", "bitte mitteilen"),
        ("de", "anlegen", "Legen Sie es an die Wand."),
        ("de", "Space", "der space"),
        ("de", "Comment", "der Commentar"),
        ("de", "SAP", "Sap"),
        ("fr", "port", "le transport"),
        (None, "Art", "Start"),
    ],
)
def test_another_word_is_not_the_term(language, target, text):
    assert find_missing_terms([Term(0, 1, [target])], text, language)


def test_each_occurrence_needs_its_own_part_of_the_translation():
    storage, space, second_space = (Term(0, 1, [text]) for text in ("Speicher", "Platz", "Platz"))
    assert not find_missing_terms([storage, space], "der Speicherplatz", "de")
    assert len(find_missing_terms([space, second_space], "der Speicherplatz", "de")) == 1


def test_every_listed_form_counts_as_the_term():
    morphology = get_morphology("de")
    for target in ("Auftrag", "Haus", "zuweisen", "offen", "Arbeitsplatz", "E-Mail-Konto"):
        forms = morphology.list_forms(target)
        assert len(forms) > 2
        assert not [
            form for form in forms if find_missing_terms([Term(0, 1, [target])], form, "de")
        ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Files and policies of data providers", ["Files", "policies", "data providers"]),
        ("Both APIs, but no api", ["APIs"]),
        ("The profile has one setting", []),
        ("Open the project", ["project"]),
        ("Switch to project view", ["project"]),
        ("In large projects the costs rise", ["projects"]),
        ("It gives you project access", ["project"]),
        ("Can project managers share it?", ["project", "share"]),
        ("Click the Share button", ["Share"]),
        ("She shared a file/project list (file(s)).", ["shared", "file", "project", "file"]),
        ("We project a loss", []),
        ("The company projects a loss", []),
        ("They will also project growth", []),
        ("Project the image", []),
        ("Losses are projected", []),
        ("Buy a share", []),
        ("Use file.txt, os.file, --file, /etc/file, file_name, file(), $file or file=1", []),
        (r"See src/file/main.py, C:\file and project::run", []),
    ],
)
def test_a_term_matches_only_where_it_is_meant(text, expected):
    assert find_words(text) == expected


def test_the_part_of_speech_selects_among_translations():
    glossary = Glossary([("project", "projet"), ("project", "projeter")])
    terms = glossary.find("We project it onto the project", "en", "fr")
    assert [term.targets for term in terms] == [["projeter"], ["projet"]]


def test_an_inflected_phrase_matches_in_the_source():
    entries = {"rotes Auto": "red car"}
    assert find_words("mit roten Autos", entries, ("de", "en")) == ["roten Autos"]


def test_an_exact_entry_beats_an_inflected_one_of_the_request():
    glossary = Glossary([("window", "Fenster")], fallback=Glossary([("Windows", "Windows")]))
    terms = glossary.find("Windows has windows and a window", "en", "de")
    assert [term.targets for term in terms] == [["Windows"], ["Fenster"], ["Fenster"]]


def test_the_capitals_of_a_title_case_glossary_are_not_enforced():
    glossary = Glossary([("Save", "Speichern"), ("File", "Datei")])
    terms = glossary.find("You can save the file", "en", "de")
    assert [term.targets for term in terms] == [["speichern"], ["Datei"]]
