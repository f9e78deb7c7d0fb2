"""gettext catalogs and templates, as documents to translate and as corpora."""

import re
from collections.abc import Iterator

from tulkur.errors import TulkurError
from tulkur.formats.existing_output import (
    attribute_errors_to_output,
    check_output_language,
    get_existing_output,
)
from tulkur.formats.inline_markup import DocumentContext, join_parts
from tulkur.formats.messages import MessageTranslator
from tulkur.formats.plurals import DEFAULT_RULE, PluralRule, compile_plural_rule, parse_plural_rule
from tulkur.formats.po_parser import (
    GENERATED_PREFIXES,
    PREVIOUS_PREFIXES,
    Catalog,
    Entry,
    MessageKey,
    PoSyntaxError,
    find_charset,
    format_statements,
    make_entry,
    parse_catalog,
)
from tulkur.formats.reader import Pair, Reader, join_lines
from tulkur.formats.unit_notes import GENERATED_NOTES, format_notes
from tulkur.text.languages import Language
from tulkur.utils.lines import BYTE_ORDER_MARK, get_display_name, open_bytes, read_lines

_CREDITS_MESSAGES = {"translator-credits", "translator_credits", "Your names", "Your emails"}
_GENERATED_COMMENTS = [f"# {note}" for note in GENERATED_NOTES]
_PREVIOUS_COMMENT = "# previous "


def rewrite(text: str, context: DocumentContext) -> str:
    """Return the catalog with its missing translations filled in."""
    catalog = parse_catalog(text)
    if context.is_for_another_language(catalog.get_field("Language")):
        _clear_translations(catalog, context)
    if existing_text := get_existing_output(context):
        with attribute_errors_to_output():
            existing = parse_catalog(existing_text)
            language = context.target_language or catalog.get_field("Language")
            check_output_language(existing.get_field("Language"), language)
        _merge_catalog(catalog, existing)
    if not catalog.entries:
        return catalog.format()
    rule = _update_header(catalog, context)

    entries = [entry for entry in catalog.entries if _is_message(entry)]
    references = (line[2:] for entry in entries for line in entry.get_comments("#:"))
    translator = MessageTranslator(
        context,
        [entry.sources["msgid"] for entry in entries],
        [location for line in references for location in line.split()],
    )
    for entry in entries:
        _translate_entry(entry, rule, translator, context)
    return catalog.format()


def _is_message(entry: Entry) -> bool:
    return bool(entry.sources.get("msgid")) and not entry.is_obsolete


def _clear_translations(catalog: Catalog, context: DocumentContext) -> None:
    """Turn a catalog for another language into a template."""
    # `msgmerge` would revive obsolete entries, in the wrong language.
    catalog.entries = [entry for entry in catalog.entries if not entry.is_obsolete]
    for entry in filter(_is_message, catalog.entries):
        if entry.sources["msgid"] in _CREDITS_MESSAGES:
            continue
        if entry.has_translation:
            context.statistics.dropped += 1
        entry.set_targets({"msgstr[0]" if "msgid_plural" in entry.sources else "msgstr": ""})
        entry.set_fuzzy(False)
        entry.remove_comments(*_GENERATED_COMMENTS, _PREVIOUS_COMMENT, *PREVIOUS_PREFIXES)
    for name in ("Language", "Plural-Forms"):
        catalog.set_field(name, "")


def _merge_catalog(catalog: Catalog, existing: Catalog) -> None:
    """Copy the translations, comments, header and obsolete entries of `existing` to `catalog`."""
    unmatched: dict[MessageKey, Entry] = {}
    duplicates = []
    for entry in sorted(existing.entries, key=lambda entry: entry.is_obsolete):
        if not entry.is_header and unmatched.setdefault(entry.key, entry) is not entry:
            duplicates.append(entry)
    merged_entries = {}
    for entry in filter(_is_message, catalog.entries):
        if existing_entry := unmatched.pop(entry.key, None):
            _merge_entry(entry, existing_entry)
            merged_entries[entry.key] = entry
    for duplicate in duplicates:  # gettext rejects a second entry with the same key
        _add_previous_text(merged_entries.get(duplicate.key) or unmatched[duplicate.key], duplicate)

    replaced_keys = unmatched.keys() | merged_entries.keys()
    catalog.entries = [e for e in catalog.entries if not (e.is_obsolete and e.key in replaced_keys)]
    for entry in unmatched.values():
        if not entry.is_obsolete and (entry.has_translation or entry.translator_comments):
            entry.make_obsolete()
        if entry.is_obsolete:
            entry.blank_lines = [""]
            catalog.entries.append(entry)
    if any(existing.trailing_lines):
        catalog.trailing_lines = existing.trailing_lines
    if header := existing.find_header():
        for name in ("Language", "Plural-Forms"):
            if not existing.get_field(name) and catalog.get_field(name):
                existing.set_field(name, catalog.get_field(name))
        if creation_date := catalog.get_field("POT-Creation-Date"):
            existing.set_field("POT-Creation-Date", creation_date)
        catalog.set_header(header)
        catalog.newline = existing.newline


def _merge_entry(entry: Entry, existing: Entry) -> None:
    """Give `entry` the translation and translator's comments of `existing`."""
    existing_comments = existing.translator_comments
    known_comments = set(existing_comments)
    new_comments = [line for line in entry.translator_comments if line not in known_comments]
    generated_comments = entry.get_comments(*GENERATED_PREFIXES)
    entry.comments = [*existing_comments, *new_comments, *generated_comments]
    if not existing.has_translation:
        return
    if existing.is_fuzzy and entry.has_translation and not entry.is_fuzzy:
        if existing.targets != entry.targets:
            _add_previous_text(entry, existing)
        return
    entry.set_targets(existing.targets)
    if not existing.is_obsolete:
        entry.target_lines = existing.target_lines
    previous_sources = existing.parse_previous_sources()
    has_changed = existing.sources != entry.sources  # in `msgid_plural`
    if has_changed and not previous_sources:
        previous_sources = existing.sources
    entry.remove_comments(*PREVIOUS_PREFIXES)
    entry.comments += format_statements(previous_sources, "#| ")
    entry.set_fuzzy(existing.is_fuzzy or has_changed)


def _add_previous_text(entry: Entry, previous: Entry) -> None:
    """Record the translation of `previous`, and the source it was made for, in comments."""
    if previous.has_translation:
        values = previous.parse_previous_sources() | previous.targets
        entry.add_translator_comments(format_statements(values, _PREVIOUS_COMMENT))


def _update_header(catalog: Catalog, context: DocumentContext) -> PluralRule | None:
    """Declare the encoding, language and plural rule. Returns the rule, or None if unknown."""
    if not re.search(r"(?i)charset=utf-8", catalog.get_field("Content-Type")):
        catalog.set_field("Content-Type", "text/plain; charset=UTF-8")
    if header := catalog.find_header():
        catalog.set_header(header)
        if context.target_language and not catalog.get_field("Language"):
            catalog.set_field("Language", context.target_language.posix)
            header.set_fuzzy(False)  # Babel does not compile a catalog with a fuzzy header
    language = Language(code) if (code := catalog.get_field("Language")) else None
    context.target_language = context.target_language or language
    rule = parse_plural_rule(catalog.get_field("Plural-Forms"))
    if rule is None:
        rule = compile_plural_rule(language) if language else None
        if language or any("msgid_plural" in entry.sources for entry in catalog.entries):
            catalog.set_field("Plural-Forms", (rule or DEFAULT_RULE).header)
    return rule


def _translate_entry(
    entry: Entry, rule: PluralRule | None, translator: MessageTranslator, context: DocumentContext
) -> None:
    if entry.sources["msgid"] in _CREDITS_MESSAGES:
        context.statistics.skipped += 1
        return
    sources, guessed_keywords = _select_sources(entry, rule)
    previous_sources = entry.parse_previous_sources() if entry.is_fuzzy else {}
    is_stale = bool(previous_sources) and previous_sources != entry.sources
    has_other_shape = ("msgstr" in entry.targets) != ("msgstr" in sources)
    if is_stale or has_other_shape:
        _add_previous_text(entry, entry)
    targets = {keyword: target for keyword, target in entry.targets.items() if target}
    if is_stale or has_other_shape or context.retranslate:
        targets = {}
    missing_keywords = [keyword for keyword in sources if keyword not in targets]
    if not missing_keywords or (entry.is_fuzzy and targets):
        context.statistics.kept += 1
        if entry.is_fuzzy:
            context.statistics.kept_for_review += 1
        return

    with context.open_unit() as unit:
        for keyword in missing_keywords:
            parts = translator.translate([sources[keyword]], entry.flags)
            targets[keyword] = sources[keyword] if parts is None else join_parts(parts, str)
        if unit.is_translated and not guessed_keywords.isdisjoint(missing_keywords):
            unit.flags.append("plural_forms")
    if not unit.is_translated and not unit.flags:
        context.statistics.skipped += 1
    entry.set_targets(dict(sorted(targets.items())))
    entry.remove_comments(*_GENERATED_COMMENTS, *PREVIOUS_PREFIXES)
    entry.add_translator_comments(f"# {note}" for note in format_notes([unit]))
    if unit.flags or context.review:
        entry.set_fuzzy(True)


def _select_sources(entry: Entry, rule: PluralRule | None) -> tuple[dict[str, str], set[str]]:
    """Return the source text for each `msgstr` keyword, and the keywords where it is a guess.

    The model sees only a singular and a plural, so it cannot tell further forms apart.
    """
    singular = entry.sources["msgid"]
    plural = entry.sources.get("msgid_plural")
    if plural is None:
        return {"msgstr": singular}, set()
    omits_number = bool(re.search("[%{]", plural)) and not re.search("[%{]", singular)
    numbers_by_form = (rule or DEFAULT_RULE).numbers_by_form
    plural_form_count = sum(1 for numbers in numbers_by_form if numbers and 1 not in numbers)
    sources = {}
    guessed_keywords = set()
    for index, numbers in enumerate(numbers_by_form):
        keyword = f"msgstr[{index}]"
        sources[keyword] = plural
        is_guess = plural_form_count > 1
        if 1 in numbers and plural_form_count:
            # "One file" is wrong in a form that 21 selects too, and doubtful in one that 0 does.
            is_guess = omits_number and len(numbers) > 1
            if not omits_number or numbers <= {0, 1}:
                sources[keyword] = singular
        if is_guess or rule is None:
            guessed_keywords.add(keyword)
    return sources, guessed_keywords


class PoReader(Reader):
    """Reads the finished translations of a catalog. A plural entry gives two pairs."""

    def __iter__(self) -> Iterator[Pair]:
        catalog = self._read_catalog()
        language = catalog.get_field("Language")
        is_reversed = False
        if language and self.languages:
            source_language, target_language = map(Language, self.languages)
            is_reversed = source_language.matches(language) and not target_language.matches(
                language
            )
        rule = parse_plural_rule(catalog.get_field("Plural-Forms")) or DEFAULT_RULE
        catalog.set_field("Content-Type", "text/plain; charset=UTF-8")
        if header := catalog.find_header():
            self.opening = _format_entry(header)
        for entry in catalog.entries:
            if entry.is_header:
                continue
            for record in _split_forms(entry, rule):
                source = record.sources.get("msgid", "")
                target = record.targets.get("msgstr", "")
                if entry.is_obsolete or entry.is_fuzzy:
                    self.skipped["obsolete" if entry.is_obsolete else "fuzzy"] += 1
                elif not target.strip() or source in _CREDITS_MESSAGES:
                    self.skipped["untranslated"] += 1
                elif is_reversed:
                    yield Pair(join_lines(target), join_lines(source), record)
                else:
                    yield Pair(join_lines(source), join_lines(target), record)

    def render(self, pair: Pair) -> tuple[str, ...]:
        """Return the pair as a PO entry."""
        return (_format_entry(pair.record),)

    def _read_catalog(self) -> Catalog:
        encoding = self.settings.encoding
        if encoding == "utf-8":
            with open_bytes(self.path) as file:
                encoding = find_charset(file.read()) or encoding
        flag = self.role.encoding_flag
        text = "".join(
            read_lines(self.path, encoding, encoding_flag=flag, keep_ends=True, allow_cr=True)
        )
        try:
            return parse_catalog(text.removeprefix(BYTE_ORDER_MARK))
        except PoSyntaxError as error:
            raise TulkurError(f"{get_display_name(self.path)}, {error}") from None


def _split_forms(entry: Entry, rule: PluralRule) -> list[Entry]:
    """Return `entry` or, for a plural, one entry for the singular and one for the plural."""
    if "msgid_plural" not in entry.sources:
        return [entry]
    sources = dict(entry.sources)
    plural = sources.pop("msgid_plural")
    # The plural wins where one form serves both numbers.
    texts = {rule.select_form(1): sources["msgid"], rule.select_form(5): plural}
    return [
        make_entry(sources | {"msgid": text}, {"msgstr": entry.targets.get(f"msgstr[{index}]", "")})
        for index, text in texts.items()
    ]


def _format_entry(entry: Entry) -> str:
    return "\n".join([*entry.get_lines(), "", ""])
