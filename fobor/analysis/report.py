def check_report_path(p):
    pass


def report_evaluation(*a):
    pass
