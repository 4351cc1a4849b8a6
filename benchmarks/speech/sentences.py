"""English sentences as phonemes. Those that warm a session up have other lengths than those that are timed."""

# ruff: noqa: RUF001

WARM_UP = (
    "ɡˈʊd mˈɔːɹnɪŋ.",
    "wˌɛn ðə fˈɛɹi hæd lˈɛft ðə hˈɑːɹbɚ, ðə pˈæsɪndʒɚz wɛnt bᵻlˈoʊ, "
    "ænd ðə ɡˈʌlz tˈɜːnd bˈæk təwˈɔːɹdz ðə ɹˈuːfs ʌvðə tˈaʊn.",
    "ʃiː kˈiːps bˈiːz bᵻhˌaɪnd ðɪ ˈoʊld mˈɪl.",
    "wʊd juː lˈaɪk sˌʌm mˈoːɹ tˈiː?",
)

UNSEEN = (
    "ðə bɹˈɪdʒ wʌz klˈoʊzd, sˌoʊ wiː tˈʊk ðə lˈɔŋ ɹˈoʊd θɹuː ðə hˈɪlz.",
    "tˈɜːn lˈɛft æt ðə stˈeɪʃən.",
    "nˈoʊbɑːdi hæd wˈaʊnd ðə klˈɑːk sˈɪns ðə sˈʌmɚ, jˈɛt ɪt stɹˈʌk twˈɛlv.",
    "ɐ kˈoʊld wˈɪnd kˈeɪm ˈɔf ðə lˈeɪk.",
    "ðə ɹˈɛsᵻpˌiː kˈɔːlz fɔːɹ θɹˈiː ˈɛɡz, ɐ kˈʌp ʌv flˈaʊɚ, ænd ɐ lˈɪɾəl pˈeɪʃəns.",
    "plˈiːz lˈiːv ɐ mˈɛsɪdʒ ˈæftɚ ðə tˈoʊn.",
    "θˈæŋk juː.",
    "ðeɪ mˈɛʒɚd ðə fˈiːld twˈaɪs, ænd ɡɑːt ɐ dˈɪfɹənt ˈænsɚɹ ˈiːtʃ tˈaɪm.",
    "ɹˈeɪn ɪz ɛkspˈɛktᵻd ɪnðə nˈɔːɹθ baɪ ˈiːvnɪŋ.",
    "ðə lˈaɪbɹɛɹi ˈoʊpənz æt nˈaɪn, bˌʌt ðə ɹˈiːdɪŋ ɹˈuːm stˈeɪz lˈɑːkt ʌntˈɪl ðə kˈɛɹɾeɪkɚ hɐz fˈɪnɪʃt hɪz bɹˈɛkfəst.",
)
